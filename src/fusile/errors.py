"""Defines the errors that Fusile raises."""


class FusileError(RuntimeError):
    """All of Fusile's own errors derive from this one."""


class ToolchainError(FusileError):
    """NVRTC, the CUDA driver or a C++ compiler is missing or unusable. Fusile never falls back on this error."""


class DefinitionError(FusileError):
    """A `FusionDefinition` is not valid, or its inputs contradict it."""


class CheckpointError(FusileError):
    """A checkpoint is damaged or incomplete, or is quantized in a way that Fusile does not read."""


class CompileError(FusileError):
    """A part of a program could not be turned into a kernel."""


class ScheduleError(CompileError):
    """A schedule is illegal, or cannot be proven to compute what its fusion says."""


class VerifyError(CompileError):
    """A stage of the compiler produced malformed IR."""


class LaunchError(FusileError):
    """A kernel could not be launched, or failed as it ran."""


class MismatchError(FusileError):
    """With the option `check`, a kernel gave a result that its reference rules out."""


class SanitizerError(LaunchError):
    """The emulator saw a kernel do something that is undefined on a GPU."""
