"""The one package that imports the SDK, on first use. It hands out mappings."""

from turnkeep.core.transport.loader import Loader

sdk_loader = Loader("anthropic_plugins.transport.calls")
