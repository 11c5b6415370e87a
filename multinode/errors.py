"""The failures that can be explained in a sentence, and so are shown without a traceback."""


class JobError(Exception):
    """The job cannot go on."""

    status = 1


class InputError(JobError):
    """A flag, a file or the way the job was launched is wrong."""

    status = 2


class Deadlock(JobError):
    """A deadlock from a rare race, so a restart is likely to succeed."""
