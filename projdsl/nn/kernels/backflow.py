"""Determinants of backflow orbitals, fused with the occupied rows of the perceptron's output layer.

Entry k of the orbitals at a site is `orbitals[spin, term, site, k] + weights[spin, term, site, k] · h`,
where h is the rectified `preactivations`, whose width is a multiple of the lane count. A block holds one
particle per column. `selection` is the pair (spin, particle count). A configuration with another
particle count gives a finite, unspecified result.
"""

from projdsl.nn.kernels import simd
from projdsl.nn.kernels.elimination import SPARE_COLUMNS, append_identity, eliminate_block
from projdsl.nn.kernels.ffi import compile_kernel

TILE_CONFIGURATIONS = 4
"""Number of configurations that share each load of the weights."""


@compile_kernel
def _add_dot_terms(totals, weight, hiddens, chunk):
    return (
        totals[0] + weight * hiddens[0][chunk],
        totals[1] + weight * hiddens[1][chunk],
        totals[2] + weight * hiddens[2][chunk],
        totals[3] + weight * hiddens[3][chunk],
    )


@compile_kernel
def _fill_site_entries(blocks, hidden, members, targets, member_count, orbitals, weights, size, width):
    """Write one site's orbitals to the scalar offsets `targets`, for the configurations `members`."""
    lane_count = simd.count_lanes(blocks)
    chunk_count = width // lane_count
    zero = simd.broadcast_scalar(0, blocks[0])
    for member in range(0, member_count, TILE_CONFIGURATIONS):
        hiddens = (
            simd.advance_pointer(hidden, members[member] * chunk_count),
            simd.advance_pointer(hidden, members[member + 1] * chunk_count),
            simd.advance_pointer(hidden, members[member + 2] * chunk_count),
            simd.advance_pointer(hidden, members[member + 3] * chunk_count),
        )
        for first in range(0, size, 2):
            second = min(first + 1, size - 1)
            first_totals = second_totals = (zero, zero, zero, zero)
            for chunk in range(chunk_count):
                simd.prevent_unrolling()
                first_weight = simd.load_vector(weights, first * width + chunk * lane_count)
                second_weight = simd.load_vector(weights, second * width + chunk * lane_count)
                first_totals = _add_dot_terms(first_totals, first_weight, hiddens, chunk)
                second_totals = _add_dot_terms(second_totals, second_weight, hiddens, chunk)
            first_sums = simd.sum_lanes(first_totals) + simd.broadcast_scalar(orbitals[first], zero)
            second_sums = simd.sum_lanes(second_totals) + simd.broadcast_scalar(orbitals[second], zero)
            for index in range(TILE_CONFIGURATIONS):
                simd.store_lane(blocks, first, targets[member + index], simd.extract_lane(first_sums, index))
                simd.store_lane(
                    blocks, second, targets[member + index], simd.extract_lane(second_sums, index)
                )


@compile_kernel
def _scatter_inverse(block, size, lane, occupation, gradient):
    """Write each particle's row of the inverse to its site in `gradient[site, k]`, and zeros elsewhere."""
    entries, orbital_count = simd.view_scalars(gradient), gradient.shape[1]
    for index in range(gradient.size):
        entries[index] = 0
    site = -1
    for particle in range(size):
        site += 1
        while site < len(occupation) - 1 and not occupation[site]:
            site += 1
        site = min(site, len(occupation) - 1)
        for k in range(size):
            simd.prevent_unrolling()
            entries[site * orbital_count + k] = simd.load_lane(block, (size + k) * size + particle, lane)


@compile_kernel
def _list_members(occupations, site_count, count, column_stride, indices):
    """List the configurations that occupy a site, with the scalar offset of each one's next column.

    The rows of `indices` are those two lists, padded to whole tiles, then the next offsets and their limits.
    """
    members, targets = simd.view_row(indices, 0), simd.view_row(indices, 1)
    offsets, limits = simd.view_row(indices, 2), simd.view_row(indices, 3)
    member_count = 0
    for member in range(count):
        simd.prevent_unrolling()
        offset = offsets[member]
        is_member = (occupations[member * site_count] != 0) & (offset < limits[member])
        members[member_count], targets[member_count] = member, offset
        offsets[member] = offset + is_member * column_stride
        member_count += is_member
    for padding in range(TILE_CONFIGURATIONS - 1):
        members[member_count + padding], targets[member_count + padding] = members[0], targets[0]
    return member_count


@compile_kernel
def evaluate_configurations(
    occupations,
    preactivations,
    selection,
    orbitals,
    weights,
    mantissas,
    exponents,
    gradients,
    indices,
    scratch,
):
    """Compute `[batch, term]` determinants, and `gradients[batch, term, site, k]` unless that is empty.

    The gradients are those of log det with respect to the orbitals. `indices` is `[4, group + tile]`, where
    `group` configurations are processed together. `scratch` holds their hidden units and their blocks.
    """
    spin, size = selection[0], selection[1]
    batch_size, width = preactivations.shape
    _, term_count, site_count, orbital_count = orbitals.shape
    hidden = simd.view_vectors(scratch)
    lane_count, group_size = simd.count_lanes(hidden), indices.shape[1] - TILE_CONFIGURATIONS
    vector_stride = simd.count_bytes(hidden) // exponents.itemsize
    blocks = simd.advance_pointer(hidden, group_size * width // lane_count)
    column_count = 2 * size if gradients.size else size
    block_stride = size * (column_count + SPARE_COLUMNS)
    for first in range(0, batch_size, group_size):
        count = min(group_size, batch_size - first)
        block_count = (count + lane_count - 1) // lane_count
        for chunk in range(count * width // lane_count):
            simd.prevent_unrolling()
            hidden[chunk] = simd.compute_relu(
                simd.load_vector(simd.view_row(preactivations, first), chunk * lane_count)
            )
        for term in range(term_count):
            for block_index in range(block_count):
                for index in range(size * size):
                    blocks[block_index * block_stride + index] = simd.broadcast_scalar(0, blocks[0])
            for member in range(count):
                simd.prevent_unrolling()
                indices[2, member] = member // lane_count * block_stride * vector_stride + member % lane_count
                indices[3, member] = indices[2, member] + size * size * vector_stride
            for site in range(site_count):
                site_occupations = simd.advance_pointer(simd.view_row(occupations, first), site)
                row = (spin * term_count + term) * site_count + site
                _fill_site_entries(
                    blocks,
                    hidden,
                    simd.view_row(indices, 0),
                    simd.view_row(indices, 1),
                    _list_members(site_occupations, site_count, count, size * vector_stride, indices),
                    simd.view_row(orbitals, row),
                    simd.view_row(weights, row * orbital_count),
                    size,
                    width,
                )
            for block_index in range(block_count):
                block = simd.advance_pointer(blocks, block_index * block_stride)
                if gradients.size:
                    append_identity(block, size)
                mantissa, exponent = eliminate_block(block, size, column_count)
                for lane in range(min(lane_count, count - block_index * lane_count)):
                    simd.prevent_unrolling()
                    index = first + block_index * lane_count + lane
                    mantissas[index, term] = simd.extract_lane(mantissa, lane)
                    exponents[index, term] = simd.extract_lane(exponent, lane)
                    if gradients.size:
                        _scatter_inverse(block, size, lane, occupations[index], gradients[index, term])
