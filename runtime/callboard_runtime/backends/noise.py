"""The random function that every back end draws with.

A draw is a race. Each allowed token gets an exponential variate E, and the token with the largest
`logit / temperature - log(E)` wins, which samples the softmax. E depends on the seed, the position
and the token alone, so there is no generator whose state batching could disturb:

    low, high = the 32-bit halves of noise_key(seed, position)
    bits = scramble(scramble(token ^ low) + high)            all modulo 2**32
    E = -log(1 - min(((bits >> 1) + 0.5) / 2**31, LARGEST_UNIFORM))

`position` is that of the row whose logits are drawn from. `scramble` is MurmurHash3's finalizer:
for each (shift, factor) of SCRAMBLE, `x = (x ^ (x >> shift)) * factor`.
"""

SCRAMBLE = ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1))
LARGEST_UNIFORM = 1 - 2**-24

_WORD = 2**64 - 1


def noise_key(seed: int, position: int) -> int:
    return _splitmix((_splitmix(seed & _WORD) + position) & _WORD)


def _splitmix(x: int) -> int:
    x = (x + 0x9E3779B97F4A7C15) & _WORD
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _WORD
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _WORD
    return x ^ (x >> 31)
