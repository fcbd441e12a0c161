"""How a model that Tercet cannot run exactly is refused."""

from tercet_serving.errors import StartupError


class UnsupportedFeatureError(StartupError):
    def __init__(self, architecture: str, feature: str) -> None:
        super().__init__(f"{architecture} uses {feature}, which Tercet does not support.")
