"""Keeping keys in the order in which they were typed."""

from textual import events
from textual.widget import Widget


async def edit_in_order(widget: Widget, event: events.Key) -> None:
    """Run the widget's own binding now.

    Textual inserts a letter at once, but runs a binding only after its key has bubbled up to the
    app. So when keys arrive together, as over a slow link, a backspace would take a later letter.
    """
    active = None if event.is_printable else widget.screen.active_bindings.get(event.key)
    if active is None or active.node is not widget:
        return
    if await widget.app.run_action(active.binding.action, widget):
        event.prevent_default()
        event.stop()
