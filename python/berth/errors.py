"""The exceptions that Berth raises. Each is also the built-in exception that it resembles."""


class BerthError(Exception):
    """The base of the others."""


class InvalidArgument(BerthError, ValueError):
    """An option or an argument has a value that Berth cannot take."""


class FileError(BerthError, OSError):
    """A file could not be read or written, or does not hold what it should. The message names the file."""


class DeviceError(BerthError, RuntimeError):
    """A device is absent, cannot be used, or failed."""


class OutOfMemory(BerthError, MemoryError):
    """The work does not fit in the device's memory or its limit. The message says what would. The device stays usable."""
