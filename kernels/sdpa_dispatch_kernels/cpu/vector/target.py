"""The processor that code is compiled for."""

from typing import NamedTuple


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str  # in LLVM's form, "+avx2,-avx512f"
    # LLVM splits a vector that the processor lacks, so these two bear on speed alone.
    vector_bytes: int
    registers: int

    @classmethod
    def of(cls, triple: str, cpu: str, features: str) -> "Target":
        present = features.split(",")
        if "+avx512f" in present:
            return cls(triple, cpu, features, 64, 32)
        return cls(triple, cpu, features, 32 if "+avx" in present else 16, 16 if _is_x86(triple) else 32)

    @property
    def is_x86(self) -> bool:
        return _is_x86(self.triple)

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def converts_float16(self) -> bool:
        """Elsewhere LLVM would call a helper that nobody links."""
        return self.is_arm or "+f16c" in self.features.split(",")


def _is_x86(triple: str) -> bool:
    return triple.startswith("x86_64")
