import pytest

from callboard.testing import ScriptedModel
from examples import tool_loop, typed_extraction
from tests.structured.kit import hermes_call

pytestmark = pytest.mark.anyio


async def test_typed_extraction(capsys):
    await typed_extraction.main()
    assert capsys.readouterr().out == "Booking(name='Maria Okafor', people=4, day='Friday')\n"


async def test_tool_loop(capsys):
    def last_result(prompt):
        return prompt.rpartition("<|start|>tool\n")[2].partition("<")[0]

    model = ScriptedModel(
        "<think>I need the price.</think>" + hermes_call("price_in_cents", '{"fruit": "pear"}'),
        lambda prompt: hermes_call("multiply", f'{{"a": 17, "b": {last_result(prompt)}}}'),
        lambda prompt: f"They cost {last_result(prompt)} cents.",
    )
    await tool_loop.main(model)
    assert capsys.readouterr().out.splitlines() == [
        'price_in_cents({"fruit": "pear"}) = 55',
        'multiply({"a": 17, "b": 55}) = 935',
        "They cost 935 cents.",
    ]
