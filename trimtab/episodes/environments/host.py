from trimtab.episodes.environments.service import EnvironmentService as Host

__all__ = ["Host"]
