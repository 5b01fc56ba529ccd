//! A read that can be slow or hang, done on a thread of its own whenever it is asked for.

use std::{
    sync::mpsc::{Receiver, SyncSender, sync_channel},
    time::Duration,
};

pub struct Errand<T> {
    ask: SyncSender<()>,
    answers: Receiver<T>,
}

impl<T: Send + 'static> Errand<T> {
    /// `None` if there can be no more threads.
    pub fn start(name: &str, mut read: impl FnMut() -> T + Send + 'static) -> Option<Self> {
        let ((ask, asked), (answer, answers)) = (sync_channel(1), sync_channel(1));
        let serve = move || asked.iter().try_for_each(|()| answer.send(read()).ok());
        std::thread::Builder::new()
            .name(name.to_owned())
            .spawn(serve)
            .ok()?;
        Some(Self { ask, answers })
    }

    pub fn ask(&self) {
        // It fails while a read is stuck.
        let _ = self.ask.try_send(());
    }

    pub fn answer(&self, patience: Duration) -> Option<T> {
        self.answers.recv_timeout(patience).ok()
    }
}
