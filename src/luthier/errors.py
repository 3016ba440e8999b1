"""The exceptions that Luthier raises. Each carries a cause and, where there is one, a remedy."""


class LuthierError(Exception):
    """Base of every error. Raised itself only for a fault of Luthier's own."""

    exit_status = 1

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\nhint: {self.hint}" if self.hint else self.message


class UsageError(LuthierError):
    """An option, a path or an array that cannot be used."""

    exit_status = 2


class ModelError(UsageError):
    """A model that is damaged, inconsistent or unsupported."""


class DeviceError(LuthierError):
    """A device that cannot be reached, or cannot run what it was given."""

    exit_status = 3


class DeviceLost(DeviceError):
    """A device or a tracker that has gone away, and may come back."""


class ToolchainError(LuthierError):
    """The compiler or the linker is missing or has failed."""

    exit_status = 3
