//! The handler, which counts what each side of a benchmark has seen.

use uct::{Buf, Completion, EpId, Failure, Handler, Message, Output, Sender};

#[derive(Default)]
pub struct Events {
    pub messages: u64,
    pub in_flight: usize,
    pub buffers: Vec<Buf>,
    pub failure: Option<anyhow::Error>,
}

impl Handler for Events {
    fn on_am(&mut self, _: &mut impl Sender, _: Message<'_>) {
        self.messages += 1;
    }

    fn on_complete(&mut self, _: &mut impl Sender, done: Completion<'_>) {
        self.in_flight -= 1;
        if let Err(error) = done.result {
            self.failure.get_or_insert(error.into());
        }
        if let Output::Buf(buf) = done.output {
            self.buffers.push(buf);
        }
    }

    fn on_error(&mut self, _: &mut impl Sender, _: EpId, failure: Failure) {
        self.failure = Some(failure.into());
    }
}
