import zlib


def varied(response: str, answer: str) -> float:
    """Differs inside every group, so that no group is skipped."""
    return zlib.crc32(response.encode()) / 2**32


def says_the(response: str) -> float:
    return float("the" in response.split())
