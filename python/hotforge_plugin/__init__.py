"""The entry points that engines load. They stand outside the package, so that being off costs no import."""

import os

PARTS = ("attention", "latent", "indexer", "nvfp4")


def enabled_parts() -> frozenset[str]:
    """What HOTFORGE_ENABLE names."""
    value = os.environ.get("HOTFORGE_ENABLE", "")
    words = frozenset(value.lower().replace(",", " ").split())
    if not words <= {"all", *PARTS}:
        raise ValueError(
            f"HOTFORGE_ENABLE is {value!r}; use all, or a list from {', '.join(PARTS)}, or unset it"
        )
    return frozenset(PARTS) if "all" in words else words


def vllm() -> None:
    if parts := enabled_parts():
        from hotforge.engines.vllm import install

        install(parts)


def sglang() -> None:
    if parts := enabled_parts():
        from hotforge.engines.sglang import install

        install(parts)
