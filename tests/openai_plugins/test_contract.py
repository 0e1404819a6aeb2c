from turnkeep.testing.contract import ProviderContract


class TestOpenAI(ProviderContract):
    pass
