"""Slater determinants with fixed orbitals, and their ratios under every hop of one particle.

The particle axes of `orbitals` and `ratios` are padded to a multiple of the lane count.
"""

from projdsl.nn.kernels import simd
from projdsl.nn.kernels.elimination import eliminate_block
from projdsl.nn.kernels.ffi import compile_kernel


@compile_kernel
def order_sites(occupation, site_count, sites):
    """List the occupied sites in ascending order, then the empty ones in descending order."""
    rank = 0
    for site in range(site_count):
        simd.prevent_unrolling()
        is_occupied = occupation[site] != 0
        sites[rank if is_occupied else site_count - 1 - (site - rank)] = site
        rank += is_occupied


@compile_kernel
def update_hop_ratios(
    occupations, is_stale, counts, orbitals, ratios, mantissas, exponents, indices, scratch
):
    """Recompute the determinants `[batch, spin]` and the `ratios[batch, spin, site, particle]` where stale.

    A ratio is the factor that the determinant gains when the row of `particle` is replaced by that of
    the empty `site`. If `ratios` is empty, only determinants are computed. `indices` is `[lane, site + 1]`.
    `scratch` holds one vector per lane, then a block of one column per site, then the same padding.
    """
    batch_size, spin_count, site_count = occupations.shape
    stride, tile = orbitals.shape[-1], simd.view_vectors(scratch)
    lane_count = simd.count_lanes(tile)
    block = simd.advance_pointer(tile, lane_count)
    sites, site_stride = simd.view_scalars(indices), site_count + 1
    for spin in range(spin_count):
        size, index = counts[spin], 0
        column_count = site_count if ratios.size else size
        rows = simd.advance_pointer(simd.view_scalars(orbitals), spin * site_count * stride)
        if not size:
            for target in range(batch_size):
                simd.prevent_unrolling()
                mantissas[target, spin] = 1
                exponents[target, spin] = 0
        while index < batch_size and size:
            used_lanes = 0
            while index < batch_size and used_lanes < lane_count:
                if is_stale[index, spin]:
                    offset = (index * spin_count + spin) * site_count
                    occupation = simd.advance_pointer(simd.view_scalars(occupations), offset)
                    order_sites(occupation, site_count, simd.advance_pointer(sites, used_lanes * site_stride))
                    sites[used_lanes * site_stride + site_count] = index
                    used_lanes += 1
                index += 1
            if not used_lanes:
                break
            for column in range(column_count):
                for start in range(0, size, lane_count):
                    simd.prevent_unrolling()
                    for lane in range(lane_count):
                        site = sites[min(lane, used_lanes - 1) * site_stride + column]
                        block[column * size + start + lane] = simd.load_vector(rows, site * stride + start)
                    simd.transpose_vectors(block, column * size + start)
            mantissa, exponent = eliminate_block(block, size, column_count)
            for lane in range(used_lanes):
                simd.prevent_unrolling()
                target = sites[lane * site_stride + site_count]
                mantissas[target, spin] = simd.extract_lane(mantissa, lane)
                exponents[target, spin] = simd.extract_lane(exponent, lane)
            for column in range(size, column_count):
                for start in range(0, size, lane_count):
                    for lane in range(lane_count):
                        tile[lane] = block[column * size + min(start + lane, size - 1)]
                    simd.transpose_vectors(tile, 0)
                    for lane in range(used_lanes):
                        simd.prevent_unrolling()
                        target, site = (
                            sites[lane * site_stride + site_count],
                            sites[lane * site_stride + column],
                        )
                        offset = ((target * spin_count + spin) * site_count + site) * stride + start
                        simd.store_vector(simd.view_scalars(ratios), offset, tile[lane])
