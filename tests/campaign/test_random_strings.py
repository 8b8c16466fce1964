"""KeOps's formula strings: nested at random against dense torch, and damaged at random."""

import random
import re

import pytest
import torch

from lazyops.keops import FormulaError
from lazyops.keops._operations import OPERATIONS
from lazyops.keops.torch import Genred
from tests.campaign import seeds
from tests.keops import examples
from tests.keops.examples import ALIASES, EXAMPLES, VARIABLES

pytestmark = pytest.mark.usefixtures("any_backend")

TOKEN = re.compile(r"\d*\.\d+|\w+|\S")
JUNK = [
    "",
    *"()[],.*-|<=09xe_ é\\\0\ud800#'",
    "**",
    "Ind()",
    "lambda",
    "__import__",
    "1j",
    "...",
    "None",
    "True",
]
NUMBERS = [
    "0",
    "1",
    "2",
    "3",
    "7",
    "-1",
    "0.5",
    "1e400",
    "-0.0",
    str(2**63),
    "10**400",
    "9" * 5000,
    "[]",
]
TAKE_VARIABLES = tuple(name for name, operation in OPERATIONS.items() if "v" in operation.arguments)


def nested(choices, variables, depth):
    """A string and its dense value. Some variables give way to formulas, squeezed into their range."""
    text = choices.choice(list(EXAMPLES))
    dense, values, texts = EXAMPLES[text][1], dict(vars(variables)), {}
    for name in "xyab" * (depth > 0 and not any(each in text for each in TAKE_VARIABLES)):
        if re.search(rf"\b{name}\b", text) and choices.random() < 0.6:
            inner, value = nested(choices, variables, depth - 1)
            if value.shape[-1] != VARIABLES[name][1]:
                inner, value = f"Sum({inner})", examples.total(value)
            texts[name] = f"(0.5 + 0.4 * Sin({name} + ({inner})))"
            values[name] = 0.5 + 0.4 * (values[name] + value).sin()
    return TOKEN.sub(lambda token: texts.get(token[0], token[0]), text), dense(type(variables)(**values))


def damaged(choices, text):
    tokens = TOKEN.findall(text)
    for _ in range(choices.randint(1, 2)):
        position = choices.randrange(len(tokens))
        token = tokens[position]
        alike = OPERATIONS if token in OPERATIONS else NUMBERS if token[:1].isdigit() else VARIABLES
        is_word = token[-1:].isalnum()
        tokens[position] = choices.choice(list(alike) if is_word and choices.random() < 0.9 else JUNK)
    return " ".join(tokens)


@pytest.mark.parametrize("seed", seeds(20))
def test_a_nested_formula_matches_dense_torch(seed):
    torch.manual_seed(seed)
    data, axis = examples.data(), seed % 2
    text, expected = nested(random.Random(seed), examples.dense(data), depth=2)
    with torch.no_grad():
        actual = Genred(text, ALIASES, axis=axis)(*data.values())
    torch.testing.assert_close(actual, expected.sum(axis).to(actual), rtol=1e-9, atol=1e-9, msg=text)


@pytest.mark.parametrize("seed", seeds(20))
def test_a_damaged_formula_runs_or_is_refused_with_a_place(seed):
    choices, data, refused = random.Random(seed), examples.data(), 0
    for _ in range(50):
        text = damaged(choices, choices.choice(list(EXAMPLES)))
        try:
            reduction = Genred(text, ALIASES, axis=1)
        except FormulaError as error:
            refused += 1
            assert str(error).endswith("^"), text
            continue
        with torch.no_grad():
            assert reduction(*data.values()).shape[0] == examples.ROWS, text
    assert 0 < refused < 50
