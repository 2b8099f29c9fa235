"""Record the entries of a checkout's directories, and later remove every entry that was added.

The kernel updates a directory's ctime when an entry is added, removed or renamed, and a process
cannot restore it. So a directory with its recorded ctime need not be read again.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from travis.files import remove_tree


class Listing(NamedTuple):
    """The entries of one directory."""

    change_time: int | None  # in nanoseconds; None if a later change could have the same time
    file_names: str  # separated by NUL, which loads much faster than a list
    directory_names: list[str]
    attributes_change_time: int | None  # that of its .gitattributes file, if it has one


type Listings = Mapping[str, Listing]  # by relative path; that of the root is ""


def list_directories(root: Path, old_listings: Listings) -> dict[str, Listing]:
    """Return the listings of `root` without its `.git`, reusing the current `old_listings`."""
    os.utime(root)
    current_time = root.stat().st_ctime_ns  # with the file system's resolution
    listings, pending_paths = {}, [""]
    while pending_paths:
        path = pending_paths.pop()
        directory = os.path.join(root, path)
        change_time, listing = os.lstat(directory).st_ctime_ns, old_listings.get(path)
        if not listing or listing.change_time != change_time:
            listing = _read_listing(directory, change_time if change_time < current_time else None)
        listings[path] = listing
        pending_paths += [os.path.join(path, name) for name in listing.directory_names]
    return listings


def _read_listing(directory: str, change_time: int | None) -> Listing:
    file_names, directory_names, attributes_change_time = [], [], None
    for entry in os.scandir(directory):
        if not entry.is_dir(follow_symlinks=False):
            file_names.append(entry.name)
            if entry.name == ".gitattributes":
                attributes_change_time = entry.stat(follow_symlinks=False).st_ctime_ns
        elif entry.name != ".git":
            directory_names.append(entry.name)
    return Listing(change_time, "\0".join(file_names), directory_names, attributes_change_time)


def get_attribute_file_times(listings: Listings) -> dict[str, int]:
    return {
        path: listing.attributes_change_time
        for path, listing in listings.items()
        if listing.attributes_change_time is not None
    }


def remove_unlisted_entries(root: Path, listings: Listings) -> None:
    """Remove all from the directory `root` that `listings` lacks, and reset directories' modes.

    Unlike `git clean`, this also removes special files, nested `.git` directories and the content
    of submodules.
    """
    pending_paths = [""]
    while pending_paths:
        path = pending_paths.pop()
        directory, listing = os.path.join(root, path), listings[path]
        directory_names = listing.directory_names
        if os.lstat(directory).st_ctime_ns != listing.change_time:
            os.chmod(directory, 0o755 if path else 0o700)
            directory_names = _remove_unlisted_children(directory, listing)
        pending_paths += [os.path.join(path, name) for name in directory_names]


def _remove_unlisted_children(directory: str, listing: Listing) -> list[str]:
    """Return the names of the subdirectories that remain."""
    file_names, directory_names = set(listing.file_names.split("\0")), set(listing.directory_names)
    remaining_names = []
    for entry in list(os.scandir(directory)):
        is_directory = entry.is_dir(follow_symlinks=False)
        if entry.name not in (directory_names if is_directory else file_names):
            remove_tree(entry.path)
        elif is_directory:
            remaining_names.append(entry.name)
    return remaining_names
