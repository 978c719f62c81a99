//! A thread for the user's code, which a store's own thread must never wait for.

use std::{
    sync::{
        OnceLock,
        mpsc::{self, SyncSender},
    },
    thread::{self, ThreadId},
};

use super::log::guard;

pub(crate) type Job = Box<dyn FnOnce() + Send>;

/// Does jobs in order, and outlives their panics. Its thread starts with the first job.
pub(crate) struct Worker {
    name: &'static str,
    backlog: usize,
    started: OnceLock<Option<(SyncSender<Job>, ThreadId)>>,
}

impl Worker {
    pub(crate) const fn new(name: &'static str, backlog: usize) -> Self {
        Self { name, backlog, started: OnceLock::new() }
    }

    /// Returns false, and drops the job, if the backlog is full.
    pub(crate) fn send(&self, job: Job) -> bool {
        let started = self.started.get_or_init(|| {
            let (sender, jobs) = mpsc::sync_channel::<Job>(self.backlog);
            let thread = thread::Builder::new().name(self.name.into());
            Some((sender, thread.spawn(|| jobs.into_iter().for_each(guard)).ok()?.thread().id()))
        });
        started.as_ref().is_some_and(|(sender, _)| sender.try_send(job).is_ok())
    }

    /// Drops `signal` once the jobs so far are done, or at once if one of them is asking.
    #[cfg(any(feature = "persist", feature = "redis"))]
    pub(crate) fn when_done(&self, signal: impl Send + 'static) {
        if matches!(self.started.get(), Some(Some((_, id))) if *id != thread::current().id()) {
            self.send(Box::new(|| drop(signal)));
        }
    }

    /// Gives the jobs so far a second to finish.
    #[cfg(any(feature = "persist", feature = "redis"))]
    pub(crate) fn wait_a_moment(&self) {
        let (signal, is_done) = mpsc::channel::<()>();
        self.when_done(signal);
        _ = is_done.recv_timeout(std::time::Duration::from_secs(1));
    }
}
