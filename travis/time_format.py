"""Format a future time, and the countdown to it."""

import math
import time


def format_countdown(seconds: float) -> str:
    """Return `seconds`, rounded up, as in "45 s", "3 min 20 s" or "2 h 5 min"."""
    minutes, whole_seconds = divmod(max(0, math.ceil(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min" if minutes else f"{hours} h"
    if minutes:
        return f"{minutes} min {whole_seconds} s" if whole_seconds else f"{minutes} min"
    return f"{whole_seconds} s"


def format_local_time(unix_time: float) -> str:
    """Return `unix_time` in the local time zone, with the date unless it is today."""
    moment = time.localtime(unix_time)
    is_today = moment[:3] == time.localtime()[:3]
    return time.strftime("%H:%M:%S" if is_today else "%Y-%m-%d %H:%M", moment)
