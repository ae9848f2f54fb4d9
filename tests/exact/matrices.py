"""Dense matrices on the whole space. NetKet's own `to_dense` takes seconds to compile."""

import numpy as np
import oracle


def find_state_indices(hilbert, configurations):
    index = {tuple(state): row for row, state in enumerate(oracle.list_states(hilbert).tolist())}
    return np.array([index[tuple(state)] for state in configurations.tolist()])


def build_dense_matrix(operator):
    states = np.asarray(operator.hilbert.all_states())
    connected, elements = map(np.asarray, operator.get_conn_padded(states))
    rows, columns = np.nonzero(elements)
    matrix = np.zeros((len(states), len(states)), elements.dtype)
    np.add.at(
        matrix,
        (rows, find_state_indices(operator.hilbert, connected[rows, columns])),
        elements[rows, columns],
    )
    return matrix


class DenseOperator:
    """An operator with the rows of `matrix`, in the order of `hilbert.all_states()`."""

    def __init__(self, hilbert, matrix):
        self.hilbert, self.matrix, self.states = hilbert, matrix, np.asarray(hilbert.all_states())
        self.dtype, self.max_conn_size = matrix.dtype, len(matrix)

    def get_conn_padded(self, x):
        connected = np.broadcast_to(self.states, (*x.shape[:-1], *self.states.shape))
        indices = find_state_indices(self.hilbert, x.reshape(-1, x.shape[-1]))
        return connected, self.matrix[indices].reshape(connected.shape[:-1])
