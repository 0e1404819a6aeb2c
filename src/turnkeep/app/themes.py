"""The app's own colours. Any of Textual's themes works as well."""

from textual.theme import Theme

DARK = Theme(
    "turnkeep-dark",
    primary="#6ea8fe",
    secondary="#56c2c0",
    accent="#c297ff",
    success="#6fcf8a",
    warning="#e5b567",
    error="#f47067",
    foreground="#dde2ea",
    background="#14171c",
    surface="#1c2027",
    panel="#2a303a",
)
LIGHT = Theme(
    "turnkeep-light",
    primary="#1f66d0",
    secondary="#0f8583",
    accent="#8a4bdc",
    success="#1f9245",
    warning="#c27400",
    error="#d92d3a",
    foreground="#22262c",
    background="#fdfdfc",
    surface="#f1f2f4",
    panel="#dfe2e7",
    dark=False,
)
