"""A tools file. Try it: turnkeep ask --tools examples/weather.py "What is the weather in Lima?" """

_SAMPLE_WEATHER = {
    "lima": "19 °C, overcast",
    "london": "11 °C, light rain",
    "madrid": "24 °C, sunny",
    "paris": "18 °C, clear",
    "rome": "22 °C, sunny",
}


def get_weather(city: str) -> str:
    """Get the current weather in a city.

    Args:
        city: The name of the city.
    """
    name = city.partition(",")[0].strip().lower()
    if name not in _SAMPLE_WEATHER:
        raise LookupError(f"this sample knows only {', '.join(map(str.title, _SAMPLE_WEATHER))}")
    return _SAMPLE_WEATHER[name]
