//! How far the slow parts of opening a dataset have got.

/// What [`DataOptions::progress`](crate::DataOptions::progress) is told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// `tokenizing`, which counts the bytes of the files, and then `checking`, which counts rows.
    pub task: &'static str,
    /// How much of it is done.
    pub done: u64,
    /// How much there is. That is not known of a pipe.
    pub total: Option<u64>,
}

pub(super) type Report<'a> = &'a (dyn Fn(Progress) + Sync);

const TASKS: [&str; 2] = ["tokenizing", "checking"];

impl Progress {
    pub(super) fn tokenizing(done: u64, total: Option<u64>) -> Self {
        Self { task: TASKS[0], done, total }
    }

    pub(super) fn checking(done: usize, total: usize) -> Self {
        Self { task: TASKS[1], done: done as u64, total: Some(total as u64) }
    }

    /// For another process.
    pub(super) fn to_numbers(self) -> [u64; 3] {
        [u64::from(self.task != TASKS[0]), self.done, self.total.unwrap_or(0)]
    }

    pub(super) fn from_numbers([task, done, total]: [u64; 3]) -> Self {
        Self { task: TASKS[usize::from(task != 0)], done, total: (total > 0).then_some(total) }
    }
}
