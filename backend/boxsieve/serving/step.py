from boxsieve.steps.step import Answer, Request, Step

__all__ = ["Answer", "Request", "Step"]
