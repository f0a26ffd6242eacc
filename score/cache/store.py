"""The cache directory, which holds finished stages, checkpoints and decoded images under their cache keys."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

from filelock import FileLock, Timeout

from score.errors import ScoreError
from score.io.files import write_text
from score.io.paths import find_project_root
from score.io.progress import log_message


class Store:
    """The paths and locks of a cache directory. It can be moved, since nothing in it depends on its location.

    docs/store.md describes the files.

    Attributes:
        root: The cache directory. By default it is data/store in the project.
        stages: The directory of finished stages.
        checkpoints: The directory of unfinished stages' checkpoints.
        runs: The directory of records that list the keys that each run needs.
        images: The directory of decoded images.
        digests: The directory of cached content hashes of image files.
        synthetic: The directory of synthetic datasets.
        locks: The directory of lock files. Its presence marks `root` as a cache.
        logs: The directory of workers' logs.
        tensorboard: The directory of TensorBoard events.
    """

    def __init__(self, root: str | PathLike[str] | None = None) -> None:
        self.root = Path(root).expanduser().absolute() if root else find_project_root() / "data" / "store"
        self.stages = self.root / "stages"
        self.checkpoints = self.root / "resume"
        self.runs = self.root / "runs"
        self.images = self.root / "images"
        self.digests = self.root / "digests"
        self.synthetic = self.root / "synthetic"
        self.locks = self.root / "locks"
        self.logs = self.root / "logs"
        self.tensorboard = self.root / "tensorboard"

    def initialize(self) -> "Store":
        """Create the cache directory if necessary, with a .gitignore for its contents.

        Returns:
            `self`.

        Raises:
            ScoreError: If a file blocks the path, or if the cache's files would be mixed with the user's.
        """
        subdirectories = [path for path in vars(self).values() if path != self.root]
        nearest_existing_path = next(path for path in (self.root, *self.root.parents) if path.exists())
        if nearest_existing_path.is_file():
            raise ScoreError(
                f"store={self.root} cannot be created, because {nearest_existing_path} is a file. Choose another path."
            )
        existing_names = [directory.name for directory in subdirectories if directory.exists()]
        if existing_names and not self.locks.is_dir():
            raise ScoreError(
                f"store={self.root} is not a cache directory and already has {existing_names[0]}/. "
                "Choose a new or empty directory."
            )
        self.locks.mkdir(parents=True, exist_ok=True)
        gitignore_path = self.root / ".gitignore"
        if not gitignore_path.exists():
            ignored_names = [".gitignore", *(directory.name for directory in subdirectories)]
            write_text(gitignore_path, "".join(f"/{name}\n" for name in ignored_names))
        return self

    def ignore_images_in_git(self) -> None:
        """Keep decoded photographs out of git, even if the .gitignore in `root` is the user's own."""
        gitignore_path = self.images / ".gitignore"
        if not gitignore_path.exists():
            write_text(gitignore_path, ".gitignore\n*.npy\n")

    @contextmanager
    def lock(self, key: str) -> Iterator[None]:
        """Hold an exclusive inter-process lock. The operating system releases it if the process dies.

        Args:
            key: The cache key to lock. The call blocks while another process holds it.
        """
        self.locks.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.locks / key)
        try:
            lock.acquire(timeout=5)
        except Timeout:
            log_message(f"Waiting for another process, which is working on {key}.")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()
