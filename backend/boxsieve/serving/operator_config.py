from boxsieve.configs.operator_config import operator_config

__all__ = ["operator_config"]
