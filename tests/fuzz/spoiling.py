"""Mutations of bytes, text and JSON, which know nothing of any one format."""

import json

ODD_INTEGERS = (0, 1, -1, 2, 3, 7, -9, 255, 1025, 65536, 10**6, 2**31 - 1, 2**31, -(2**31), 2**40, 2**63 - 1, -(2**63))
ODD_REALS = (0.0, -0.0, -1.0, 0.5, 5e-324, 1e-300, 1e-30, 1e30, 1.7e308, float("inf"), float("-inf"), float("nan"))
ODD_TEXTS = (
    "",
    " ",
    "\0",
    "\udcff",
    "\x1b[2J",
    'a"*/\n%s',
    "$\\frac{$",
    "[/b]{0}",
    "\u0663\u00b2",
    "-",
    "=",
    "x" * 9999,
)
# As they stand in a file. Python could not write these.
_RAW = (
    "1e999",
    "9" * 400,
    "9" * 5000,
    "[" * 5000 + "]" * 5000,
    "[" * 400 + "]" * 400,
    '{"a":' * 5000 + "1" + "}" * 5000,
)
_MARK = "\ue000"


def spoil_bytes(data, random, start=0, end=None):
    """One to three changes, which begin between `start` and `end`."""
    data = bytearray(data)
    for _ in range(random.randint(1, 3)):
        at, length = random.randint(start, end or max(start, len(data))), random.choice((1, 1, 2, 4, 8, 64))
        match random.randrange(8):
            case 0 | 1 | 2 if at < len(data):
                data[at] ^= 1 << random.randrange(8)
            case 3:
                data[at : at + length] = random.randbytes(length)
            case 4:
                data[at : at + length] = random.choice(ODD_INTEGERS).to_bytes(64, "little", signed=True)[:length]
            case 5:
                del data[at : at + length]
            case 6:
                data[at:at] = data[at : at + length] * random.choice((1, 1, 500))
            case _:
                del data[at:]
    return bytes(data)


def spoil_text(text, random, words=()):
    for _ in range(random.randint(1, 2)):
        at, new = random.randint(0, len(text)), random.choice(random.choice((words or ODD_TEXTS, ODD_TEXTS, " ,-+=:@")))
        new = random.choice((new, new, "", str(random.choice(ODD_INTEGERS)), random.choice(_RAW)))
        text = text[:at] + new + text[at + random.choice((0, 0, 1, 3, len(text))) :]
    return text


def spoil_json(text, random):
    """Changes one value, which may lie in JSON that a string holds."""
    root = [json.loads(text)]
    holder, key = random.choice(list(_places(root)))
    if random.random() < 0.3:  # or the many leaves would crowd out the fields
        holder, key = random.choice(list(_places(root, 2)))
    if holder is not root and random.random() < 0.1:
        del holder[key]
    else:
        holder[key] = _odd(holder[key], random)
    return json.dumps(root[0], separators=(",", ":")).replace(json.dumps(_MARK), random.choice(_RAW))


def _places(holder, depth=99):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list) and depth > 1:
            yield from _places(holder[key], depth - 1)


def _odd(value, random):
    """Mostly of the same type, since that gets further."""
    if isinstance(value, str) and value.startswith('{"') and random.random() < 0.9:
        return spoil_json(value, random)
    if random.random() < 0.6:
        match value:
            case int():
                return random.choice((*ODD_INTEGERS, 10**400))
            case float():
                return random.choice(ODD_REALS)
            case str() if value.endswith("+00:00"):
                return random.choice(("0001-01-01T00:00+23:59", "9999-12-31T23:59-23:59", value[:-6], "1970-01-01T00Z"))
            case str():
                return random.choice((random.choice(ODD_TEXTS), spoil_text(value, random), f"{value[:-1]}0"))
            case list():
                return random.choice(([], value[1:], value[::-1], value * 2, value[:1] * 300))
    odd = (*map(random.choice, (ODD_INTEGERS, ODD_REALS, ODD_TEXTS)), None, True, [], {}, [value], str(value), _MARK)
    return random.choice(odd)
