"""Seeded damage to bytes, JSON values and state_dicts."""

import copy
import math

import numpy as np
import torch

INTEGERS = [-(2**63), -1, 0, 1, 2, 3, 7, 64, 10**3, 10**6, 2**24, 2**30, 2**31, 2**62, 2**63 - 1]
REALS = [-1.0, 0.0, 0.5, 1e-320, 1e300, math.inf, -math.inf, math.nan]
WORDS = ["", "a.b", "\0", "\ud800", "tensor", "dict", "namedtuple", "bool", "complex64", "Queue"]
VALUES = [*INTEGERS, *REALS, *WORDS, 2**64, 10**400, None, True, [], {}, [[]], [0], {"code": 1}]
DTYPES = [torch.bool, torch.uint8, torch.int32, torch.int64, torch.bfloat16, torch.complex64]


def in_bytes(data, rng):
    data = bytearray(data)
    at = rng.randrange(len(data) + 1)
    match rng.randrange(5):
        case 0:
            del data[at:]
        case 1:
            data[at:at] = rng.randbytes(rng.randint(1, 9))
        case 2:
            del data[at : at + rng.randint(1, 9)]
        case 3:
            data[at : at + 1] = rng.choice([rng.randbytes(1), rng.choice("0129-,").encode()])
        case 4:
            return in_words(data, rng)
    return bytes(data)


def in_words(data, rng):
    """Keeps the length, and puts an extreme number in the place of another."""
    data = bytearray(data)
    if len(data) >= 8:
        words = np.frombuffer(data, np.int64, len(data) // 8)
        words = words.view(np.float64) if rng.random() < 0.2 else words
        words[rng.randrange(len(words))] = rng.choice(INTEGERS if words.dtype == int else REALS)
    return bytes(data)


def places_in(node):
    """Each container in a JSON value, with each of its keys."""
    if isinstance(node, dict | list):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from places_in(node[key])


def in_json(value, rng):
    root = [copy.deepcopy(value)]
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        places = [*places_in(root)]
        node, key = rng.choice(places)
        other, other_key = rng.choice(places)
        match rng.randrange(8):
            case 0 if node is not root:
                del node[key]
            case 1:
                node[key] = copy.deepcopy(other[other_key])
            case 2:
                node[key] = [copy.deepcopy(node[key]) for _ in range(rng.choice([1, 2, 70]))]
            case 3 if type(node[key]) is int:
                node[key] += rng.choice([-64, -8, -1, 1, 8, 64])
            case 4 | 5 if type(node[key]) in (int, float):
                node[key] = rng.choice(INTEGERS + REALS)
            case _:
                node[key] = copy.deepcopy(rng.choice(VALUES))
    return root[0]


def in_state(state, rng):
    state = dict(state)
    key = rng.choice(list(state))
    value = state[key]
    match rng.randrange(10):
        case 0:
            del state[key]
        case 1:
            state[key + rng.choice(["|x", ".x", "%"])] = state.pop(key)
        case 2:
            state[key] = rng.choice([*state.values(), *VALUES])
        case _ if not isinstance(value, torch.Tensor):
            state[key] = in_json(value, rng)
        case 3:
            state[key] = torch.zeros(value.shape, dtype=rng.choice(DTYPES))
        case 4:
            state[key] = rng.choice([value[None], value.flatten()[1:], value.to("meta")])
        case _ if value.numel():
            changed = in_words(value.flatten().view(torch.uint8).numpy().tobytes(), rng)
            state[key] = torch.frombuffer(bytearray(changed), dtype=value.dtype).view(value.shape)
    return state
