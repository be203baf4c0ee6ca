"""The names of the supervisor that the environments' callers use."""

from trimtab.user_code.errors import EnvironmentFailed, EpisodesLost, PromptTooLong
from trimtab.user_code.supervisor import FREE_LOSSES, HostPool, HostProcess

__all__ = ["FREE_LOSSES", "EnvironmentFailed", "EpisodesLost", "HostPool", "HostProcess", "PromptTooLong"]
