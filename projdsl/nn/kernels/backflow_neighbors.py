"""The determinants of `backflow.py` at the neighbors of a configuration, with one neighbor per SIMD lane.

The neighbors share the sites of all particles except those that hop. All lanes are therefore filled for
the original sites, and then the column of each hopping particle is replaced.
"""

from projdsl.nn.kernels import simd
from projdsl.nn.kernels.elimination import eliminate_block
from projdsl.nn.kernels.ffi import compile_kernel

TILE_ENTRIES = 10
"""Number of accumulators: enough to hide the latency of two fused multiply-add units, and to share loads."""

INDEX_ROWS = 6
"""Number of temporary integer arrays that `evaluate_neighbors` needs."""


@compile_kernel
def _add_lane_terms(totals, rows, unit, hidden):
    return (
        totals[0] + simd.broadcast_scalar(rows[0][unit], hidden) * hidden,
        totals[1] + simd.broadcast_scalar(rows[1][unit], hidden) * hidden,
        totals[2] + simd.broadcast_scalar(rows[2][unit], hidden) * hidden,
        totals[3] + simd.broadcast_scalar(rows[3][unit], hidden) * hidden,
        totals[4] + simd.broadcast_scalar(rows[4][unit], hidden) * hidden,
    )


@compile_kernel
def _start_tile(orbitals, weights, offsets, width, template):
    """Return the weight rows and the initial totals of the five entries at `offsets`."""
    rows = (
        simd.advance_pointer(weights, offsets[0] * width),
        simd.advance_pointer(weights, offsets[1] * width),
        simd.advance_pointer(weights, offsets[2] * width),
        simd.advance_pointer(weights, offsets[3] * width),
        simd.advance_pointer(weights, offsets[4] * width),
    )
    return rows, (
        simd.broadcast_scalar(orbitals[offsets[0]], template),
        simd.broadcast_scalar(orbitals[offsets[1]], template),
        simd.broadcast_scalar(orbitals[offsets[2]], template),
        simd.broadcast_scalar(orbitals[offsets[3]], template),
        simd.broadcast_scalar(orbitals[offsets[4]], template),
    )


@compile_kernel
def _fill_shared_entries(block, entry_count, offsets, orbitals, weights, width, hidden, units, unit_count):
    """Evaluate the orbitals at `offsets` for all lanes. `hidden` holds the values of the active `units`."""
    for entry in range(0, entry_count, TILE_ENTRIES):
        low_rows, low = _start_tile(orbitals, weights, simd.advance_pointer(offsets, entry), width, block[0])
        high_rows, high = _start_tile(
            orbitals, weights, simd.advance_pointer(offsets, entry + 5), width, block[0]
        )
        for index in range(unit_count):
            simd.prevent_unrolling()
            low = _add_lane_terms(low, low_rows, units[index], hidden[index])
            high = _add_lane_terms(high, high_rows, units[index], hidden[index])
        block[entry], block[entry + 1], block[entry + 2], block[entry + 3], block[entry + 4] = low
        block[entry + 5], block[entry + 6], block[entry + 7], block[entry + 8], block[entry + 9] = high


@compile_kernel
def _replace_column(column, lane, size, orbitals, weights, width, hidden):
    """Overwrite one lane of a particle's column with the orbitals of the site that it moved to."""
    lane_count = simd.count_lanes(column)
    zero = simd.broadcast_scalar(0, column[0])
    for first in range(0, size, 4):
        rows = (first, min(first + 1, size - 1), min(first + 2, size - 1), min(first + 3, size - 1))
        totals = (zero, zero, zero, zero)
        for chunk in range(width // lane_count):
            simd.prevent_unrolling()
            chunk_weights = simd.advance_pointer(weights, chunk * lane_count)
            totals = (
                totals[0] + simd.load_vector(chunk_weights, rows[0] * width) * hidden[chunk],
                totals[1] + simd.load_vector(chunk_weights, rows[1] * width) * hidden[chunk],
                totals[2] + simd.load_vector(chunk_weights, rows[2] * width) * hidden[chunk],
                totals[3] + simd.load_vector(chunk_weights, rows[3] * width) * hidden[chunk],
            )
        sums = simd.sum_lanes(totals)
        for index in range(4):
            simd.store_lane(column, rows[index], lane, simd.extract_lane(sums, index) + orbitals[rows[index]])


@compile_kernel
def _find_hops(modes, deltas, slot_count, first_mode, site_count, ranks, sources, targets):
    """Pair the emptied and the filled sites of one spin. Return the number of hops and their fermion sign."""
    source_count = target_count = 0
    for slot in range(slot_count):
        simd.prevent_unrolling()
        site = modes[slot] - first_mode
        is_inside = (site >= 0) & (site < site_count)
        sources[source_count] = targets[target_count] = site
        source_count += is_inside & (deltas[slot] < 0)
        target_count += is_inside & (deltas[slot] > 0)
    hop_count, crossing_count = min(source_count, target_count), 0
    for hop in range(hop_count):
        simd.prevent_unrolling()
        source, target = sources[hop], targets[hop]
        crossing_count += ranks[source] + ranks[target] + (target > source)
        for earlier in range(hop):
            simd.prevent_unrolling()
            crossing_count += (sources[earlier] < source) != (sources[earlier] < target)
            crossing_count += (targets[earlier] < source) != (targets[earlier] < target)
    return hop_count, 1 - 2 * (crossing_count & 1)


@compile_kernel
def _list_occupied_entries(occupation, size, orbital_count, ranks, offsets):
    """Store the number of particles before each site, and the offset of each matrix entry in the orbitals."""
    rank = 0
    for site in range(len(occupation)):
        ranks[site] = rank
        if occupation[site] and rank < size:
            for k in range(size):
                simd.prevent_unrolling()
                offsets[rank * size + k] = site * orbital_count + k
            rank += 1


@compile_kernel
def _update_hidden_units(hidden, width, preactivations, slopes, modes, deltas, slot_count):
    """Store one neighbor's rectified hidden units. The slots are read in pairs."""
    lane_count, real = simd.count_lanes(hidden), simd.get_real_part(hidden[0])
    for slot in range(0, slot_count, 2):
        first = simd.advance_pointer(slopes, modes[slot] * width)
        second = simd.advance_pointer(slopes, modes[slot + 1] * width)
        first_delta = simd.broadcast_scalar(deltas[slot], real)
        second_delta = simd.broadcast_scalar(deltas[slot + 1], real)
        for chunk in range(width // lane_count):
            simd.prevent_unrolling()
            total = hidden[chunk] if slot else simd.load_vector(preactivations, chunk * lane_count)
            total += first_delta * simd.load_vector(first, chunk * lane_count)
            total += second_delta * simd.load_vector(second, chunk * lane_count)
            hidden[chunk] = total if slot + 2 < slot_count else simd.compute_relu(total)


@compile_kernel
def _collect_active_units(by_neighbor, width, used_lanes, by_unit, units):
    """Transpose to one neighbor per lane, keep the units that are active in any, and return their count."""
    lane_count = simd.count_lanes(by_unit)
    chunk_count, unit_count = width // lane_count, 0
    for chunk in range(chunk_count):
        for lane in range(lane_count):
            by_unit[chunk * lane_count + lane] = by_neighbor[min(lane, used_lanes - 1) * chunk_count + chunk]
        simd.transpose_vectors(by_unit, chunk * lane_count)
        for lane in range(lane_count):
            values = by_unit[chunk * lane_count + lane]
            by_unit[unit_count], units[unit_count] = values, chunk * lane_count + lane
            unit_count += simd.has_nonzero_lane(values)
    return unit_count


@compile_kernel
def _are_all_zero(values, count):
    index = 0
    while index < count and values[index] == 0:
        index += 1
    return index == count


@compile_kernel
def evaluate_neighbors(
    occupations,
    preactivations,
    modes,
    deltas,
    selection,
    orbitals,
    weights,
    slopes,
    mantissas,
    exponents,
    indices,
    scratch,
):
    """Compute `[batch, neighbor, term]` determinants after the changes `[batch, neighbor, slot]`.

    `slopes[mode, unit]` is the derivative of the preactivations with respect to the occupations. The slot
    count is even. `indices` has `INDEX_ROWS` rows, and `scratch` holds 2 · width vectors and a padded block.
    `preactivations` holds `width` values for each configuration, or for each of its neighbors.
    """
    spin, size = selection[0], selection[1]
    batch_size, neighbor_count, slot_count = modes.shape
    _, term_count, site_count, orbital_count, width = weights.shape
    by_neighbor = simd.view_vectors(scratch)
    by_unit, block = simd.advance_pointer(by_neighbor, width), simd.advance_pointer(by_neighbor, 2 * width)
    lane_count, row_stride = simd.count_lanes(block), width * (preactivations.shape[1] > width)
    offsets, ranks = simd.view_row(indices, 0), simd.view_row(indices, 1)
    sources, targets = simd.view_row(indices, 2), simd.view_row(indices, 3)
    units, signs = simd.view_row(indices, 4), simd.view_row(indices, 5)
    for index in range(size * size + TILE_ENTRIES):
        simd.prevent_unrolling()
        offsets[index] = 0
    for image in range(batch_size):
        _list_occupied_entries(occupations[image], size, orbital_count, ranks, offsets)
        for first in range(0, neighbor_count, lane_count):
            used_lanes, first_change = min(lane_count, neighbor_count - first), image * neighbor_count + first
            # Callers pad with unchanged configurations, whose result the previous lane then holds.
            if first and _are_all_zero(
                simd.view_row(deltas, first_change - 1), (used_lanes + 1) * slot_count
            ):
                for index in range(first, first + used_lanes):
                    for term in range(term_count):
                        simd.prevent_unrolling()
                        mantissas[image, index, term] = mantissas[image, first - 1, term]
                        exponents[image, index, term] = exponents[image, first - 1, term]
                continue
            for lane in range(used_lanes):
                _update_hidden_units(
                    simd.advance_pointer(by_neighbor, lane * (width // lane_count)),
                    width,
                    simd.advance_pointer(simd.view_row(preactivations, image), (first + lane) * row_stride),
                    simd.view_scalars(slopes),
                    simd.view_row(modes, first_change + lane),
                    simd.view_row(deltas, first_change + lane),
                    slot_count,
                )
            unit_count = _collect_active_units(by_neighbor, width, used_lanes, by_unit, units)
            for term in range(term_count):
                first_site = (spin * term_count + term) * site_count
                term_orbitals = simd.view_row(orbitals, first_site)
                term_weights = simd.view_row(weights, first_site * orbital_count)
                _fill_shared_entries(
                    block,
                    size * size,
                    offsets,
                    term_orbitals,
                    term_weights,
                    width,
                    by_unit,
                    units,
                    unit_count,
                )
                for lane in range(used_lanes):
                    lane_modes, lane_deltas = (
                        simd.view_row(modes, first_change + lane),
                        simd.view_row(deltas, first_change + lane),
                    )
                    hop_count, signs[lane] = _find_hops(
                        lane_modes,
                        lane_deltas,
                        slot_count,
                        spin * site_count,
                        site_count,
                        ranks,
                        sources,
                        targets,
                    )
                    for hop in range(hop_count):
                        _replace_column(
                            simd.advance_pointer(block, min(ranks[sources[hop]], size - 1) * size),
                            lane,
                            size,
                            simd.view_row(orbitals, first_site + targets[hop]),
                            simd.view_row(weights, (first_site + targets[hop]) * orbital_count),
                            width,
                            simd.advance_pointer(by_neighbor, lane * (width // lane_count)),
                        )
                mantissa, exponent = eliminate_block(block, size, size)
                for lane in range(used_lanes):
                    simd.prevent_unrolling()
                    mantissas[image, first + lane, term] = signs[lane] * simd.extract_lane(mantissa, lane)
                    exponents[image, first + lane, term] = simd.extract_lane(exponent, lane)
