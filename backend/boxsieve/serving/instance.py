from boxsieve.backend.instance import Instance

__all__ = ["Instance"]
