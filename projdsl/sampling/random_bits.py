"""Random numbers for compiled loops, from XLA's counter-based generator.

Each call of a `jax.random` function in a program compiles its own hashing loop, and the dozens in a sampler
took longer to compile than the network. Here one call returns all the words of a move and the next state.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, UInt32

type Stream = UInt32[Array, " 4"]
"""The key and the counter of the generator."""
type Bits = UInt32[Array, "*batch"]

STREAM_WORD_COUNT = 4
_FLOAT32_PRECISION = 24


def create_stream(key: PRNGKeyArray) -> Stream:
    """Return the stream that `key` seeds."""
    return jnp.resize(jax.random.key_data(key), (STREAM_WORD_COUNT,))


def draw_bits(stream: Stream, shape: tuple[int, ...]) -> tuple[Stream, Bits]:
    """Return the advanced stream, and an array of independent uniform words."""
    return lax.rng_bit_generator(stream, shape, jnp.uint32, lax.RandomAlgorithm.RNG_PHILOX)


def convert_to_uniform(bits: Bits) -> Float[Array, "*batch"]:
    """Map words to uniform numbers in [0, 1)."""
    return (bits >> (32 - _FLOAT32_PRECISION)).astype(jnp.float32) * 2.0**-_FLOAT32_PRECISION


def convert_to_index(bits: Bits, count: ArrayLike) -> Int[Array, "*batch"]:
    """Map words to uniform integers in [0, `count`), or to 0 where `count` is 0."""
    return (bits % jnp.maximum(count, 1).astype(jnp.uint32)).astype(jnp.int32)


def convert_to_key(bits: UInt32[Array, "chain word"]) -> PRNGKeyArray:
    """Return a JAX key made of the first two words of `bits`."""
    return jax.random.wrap_key_data(bits[0, :2], impl="threefry2x32")
