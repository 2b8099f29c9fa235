"""Build the commit that joins accepted tasks to the user's branch. No branch moves."""

import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from travis.error_codes import ErrorCode
from travis.errors import require
from travis.git import run_git
from travis.mailbox.records import LaunchConfig, Run, Task, Verdict
from travis.mailbox.store import Store
from travis.workers.git import history
from travis.workers.git.commits import get_commit_message, is_ancestor
from travis.workers.git.containment import Change, find_containing_commits
from travis.workers.git.merge import MergeConflictError, TreeMerger
from travis.workers.operations.handoff import RunOptions, start_run
from travis.workers.operations.landed import get_search_start
from travis.workers.paths import shorten_id
from travis.workers.tasks import queries
from travis.workers.tasks.commit_messages import format_commit_message, format_squash_message
from travis.workers.tasks.spec import TaskSpec
from travis.workers.tasks.views import TaskView, build_task_view

_MAX_TASK_NAME_LENGTH = 200


class IntegrationBuilder(msgspec.Struct):
    store: Store
    root: str
    merger: TreeMerger
    wait_for_resolver: Callable[[Run], object] | None  # if None, a conflict is raised
    tip: str
    squash: bool = False  # each task becomes one commit
    merged_tasks: list[Task] = []
    # The changes of these tasks' verdicts that the branch had before, with the commit for each.
    landed_changes: dict[Change, str] = {}
    branch_tips: history.BranchTips = history.BranchTips({}, {})

    def add_tasks(self, tasks: Sequence[Task]) -> None:
        """Merge `tasks`, which are sorted by dependency, into `tip`."""
        self.branch_tips = history.list_branch_tips(self.root)
        self.landed_changes = find_containing_commits(
            self.root,
            {*self._list_judged_changes(task) for task in tasks},
            [self.tip],
            get_search_start(task.created_at for task in tasks),
        )
        # A dependent task has already merged its dependencies, so those merges are not repeated.
        for task in () if self.squash else reversed(tasks):
            if commit := self._find_fast_forward_commit(task):
                self.tip = commit
        for task in tasks:
            self._add_task(task)

    def apply_message(self, original_tip: str, message: str) -> None:
        """Make `tip` one commit on `original_tip` with `message`: a squash, or else a merge."""
        parents = [original_tip]
        if not self.squash:
            tip_parents = run_git(self.root, "rev-parse", f"{self.tip}^@").split()
            is_new_merge = len(tip_parents) == 2 and tip_parents[0] == original_tip
            parents.append(tip_parents[1] if is_new_merge else self.tip)
        self.tip = self.merger.create_commit(f"{self.tip}^{{tree}}", parents, message)

    def _list_judged_changes(self, task: Task) -> list[Change]:
        """Return the change of each final verdict of `task`, newest first."""
        verdicts = self.store.find(Verdict, task_id=task.id, final=True, newest_first=True)
        return [
            Change(findings.base, findings.commit)
            for findings in (verdict.findings for verdict in verdicts)
            if findings.base and findings.commit and findings.base != findings.commit
        ]

    def _find_fast_forward_commit(self, task: Task) -> str | None:
        if not task.definition.dependencies or task.definition.commit_policy != "commit":
            return None
        commit = build_task_view(self.store, task).commit
        starts_at_tip = task.launch is not None and task.launch.base == self.tip
        return (
            commit
            if commit and starts_at_tip and is_ancestor(self.root, self.tip, commit)
            else None
        )

    def _add_task(self, task: Task) -> None:
        if task.landed_as and is_ancestor(self.root, task.landed_as, self.tip):
            if not task.landed_at:  # its landing was interrupted before it was recorded
                self.merged_tasks.append(task)
            return
        view = build_task_view(self.store, task)
        if view.base and view.commit and view.commit != view.base:
            self._require_mergeable(task, view)
            try:
                self.tip = self._merge_task(task, view, Change(view.base, view.commit))
            except MergeConflictError as conflict:
                if self.wait_for_resolver is None:
                    raise
                self._resolve_conflict(task, conflict, self.wait_for_resolver)
        self.merged_tasks.append(task)

    def _require_mergeable(self, task: Task, view: TaskView) -> None:
        task_id = shorten_id(task.id)
        require(
            view.commits,
            ErrorCode.COMMIT_POLICY,
            f"{task.name} was run with --no-commit. Use `travis234 diff {task_id} | git apply`.",
        )
        branch_tip = self.branch_tips.get_tip(view.branch) if task.launch else None
        require(
            branch_tip in (None, view.commit),
            ErrorCode.BRANCH_MOVED,
            f"{view.branch} has changed since it was checked. "
            f"Run `travis234 recheck {task_id}` first.",
        )

    def _merge_task(self, task: Task, view: TaskView, change: Change) -> str:
        base, commit = change
        launch_base = task.launch.base if task.launch and task.launch.base else base
        message = None
        landed_commit = self._find_landed_commit(task, change)
        if parents := task.definition.merges:
            # One commit with the resolved files, so that no conflict marker enters the history.
            message = get_commit_message(self.root, base)
            commit = self.merger.create_commit(f"{commit}^{{tree}}", parents, message)
            base = launch_base = parents[0]
        elif landed_commit == commit:
            return self.tip
        elif landed_commit:  # only the follow-up remains
            base = launch_base = landed_commit
            message = get_commit_message(self.root, commit)
        if not self.squash and self._has_history_of(task, launch_base):
            merge_message = format_commit_message(f"Merge {task.name}", view.title or "")
            return self.merger.merge(self.tip, commit, task.name, merge_message)
        message = message or format_squash_message(
            view.title or task.name,
            view.body or "",
            history.list_commit_messages(self.root, base, commit),
        )
        return self.merger.cherry_pick(self.tip, base, commit, task.name, message)

    def _find_landed_commit(self, task: Task, change: Change) -> str | None:
        """Return the latest commit of `change` that had a verdict and has landed, or None."""
        for judged in self._list_judged_changes(task):
            is_landed = judged.base == change.base and judged in self.landed_changes
            if is_landed and is_ancestor(self.root, judged.commit, change.commit):
                return judged.commit
        return None

    def _has_history_of(self, task: Task, launch_base: str) -> bool:
        """Return whether a merge of `task` would add no commits but its own."""
        dependencies = (self.store.get(Task, id) for id in task.definition.dependencies)
        changes = [*self._list_judged_changes(dependency)[:1] for dependency in dependencies]
        return task.start is None and all(
            is_ancestor(self.root, commit, self.tip)
            for commit in (launch_base, *(change.commit for change in changes))
        )

    def _resolve_conflict(
        self, task: Task, conflict: MergeConflictError, wait_for_resolver: Callable[[Run], object]
    ) -> None:
        if not conflict.files:
            raise conflict
        files = shlex.join(conflict.files)
        launch = task.launch or LaunchConfig(repository=self.root)
        task_spec = TaskSpec(
            name=f"resolve-{task.name}"[:_MAX_TASK_NAME_LENGTH],
            prompt=f"A merge left conflicts in {files}. Resolve them, keeping the intent of both "
            f"sides. The incoming side was for this task:\n\n{task.definition.objective}",
            checks=[f"! git grep -nE '^(<{{7}}|>{{7}}) ' -- {files}", *task.definition.checks],
            agent=[launch.agent],
        )
        run_options = RunOptions(
            working_directory=Path(self.root),
            base=conflict.conflict_commit,
            merges=run_git(self.root, "rev-parse", f"{conflict.conflict_commit}^@").split(),
            choice=launch.choice,
            approve=launch.approve,
            strict=launch.strict,
            pass_env=launch.pass_env,
            hidden_paths=launch.hidden_paths,
        )
        run = start_run(self.store, [task_spec], run_options)
        wait_for_resolver(run)
        resolver = queries.get_single_task(self.store, run)
        require(
            resolver.is_accepted,
            ErrorCode.MERGE_CONFLICT,
            f"{conflict} The resolution, {shorten_id(resolver.id)}, is {resolver.verdict}.",
        )
        self._add_task(resolver)
