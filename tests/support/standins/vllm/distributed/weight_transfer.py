class WeightTransferEngine:
    def __init__(self, device, model):
        self.device, self.model = device, model

    def update_weights(self, update_info):
        self.receive_weights(self.update_info_cls(**update_info))


class WeightTransferEngineFactory:
    registry = {}  # noqa: RUF012

    @classmethod
    def register_engine(cls, name, module_path_or_cls):
        cls.registry[name] = module_path_or_cls
