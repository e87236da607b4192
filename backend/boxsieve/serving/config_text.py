from boxsieve.configs.config_text import parameter_text, render, write_model

__all__ = ["parameter_text", "render", "write_model"]
