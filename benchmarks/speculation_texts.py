"""Real text to time speculation on. Random tokens make a model loop, which flatters it."""

import colorsys
import inspect
import textwrap

LETTER = (
    "Dear residents, the water supply to Alder Court will be turned off on Thursday from nine in "
    "the morning until about three in the afternoon, while engineers replace the main valve in the "
    "basement. Please fill a kettle and a few bottles the evening before, and do not run washing "
    "machines or dishwashers during the work. When the supply returns, the water may look cloudy "
    "for some minutes; let the cold tap run until it clears. Anyone who depends on water for "
    "medical equipment should call the caretaker by Tuesday, so that we can arrange a tank. The "
    "lift will stay in service, but the bicycle store will be locked, because the engineers need "
    "it for their tools. We are sorry for the trouble, and thank you for your patience."
)
REPORT_WITH_TYPOS = (
    "The survey team reached the upper valley on the fourth day and made camp beside the old "
    "bridge. Over the following week they counted nests along both banks of the river, and "
    "recieved help from two local farmers who knew the marsh well. Numbers were higher than last "
    "year on the eastern side, where grazing has stopped, but definately lower near the new road. "
    "Heavy rain made the last two counts unreliable, so they have been left out of the totals. The "
    "team recommends that the fence be extended before next spring, and that a seperate count be "
    "made of the birds that winter on the lake."
)
RECORDS = """\
{"station": "Harbour Road", "platforms": 2, "step_free": true, "opened": 1887}
{"station": "Mill Lane", "platforms": 1, "step_free": false, "opened": 1902}
{"station": "Castle Junction", "platforms": 6, "step_free": true, "opened": 1851}
{"station": "North Quarry", "platforms": 2, "step_free": false, "opened": 1924}
{"station": "University", "platforms": 4, "step_free": true, "opened": 1978}"""

QUOTING = {
    "quote a letter": f"Repeat this text exactly:\n\n{LETTER}",
    "fix spelling": f"Fix the spelling in this text:\n\n{REPORT_WITH_TYPOS}",
    "edit records": f"Repeat these lines, with Mill Lane renamed to Mill Street:\n\n{RECORDS}",
    **{
        f"edit {function.__name__}": "Add type hints to this function and show the whole function:"
        f"\n```python\n{inspect.getsource(function)}```"
        for function in (colorsys.rgb_to_hsv, textwrap.indent)
    },
}

_TOPICS = [
    "tides",
    "sourdough bread",
    "compound interest",
    "the Roman roads",
    "chess openings",
    "volcanoes",
    "bicycle gears",
    "honey bees",
]
_REQUESTS = [
    "Explain {} to a beginner.",
    "What do people often get wrong about {}?",
    "Write the opening of a magazine article on {}.",
    "I have to give a short talk on {}. What should I say?",
]
CHAT = [request.format(topic) for topic in _TOPICS for request in _REQUESTS]
