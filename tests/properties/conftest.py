from tests.properties import streams


def pytest_configure(config):
    if config.option.soak:
        streams.EXAMPLES = 100
