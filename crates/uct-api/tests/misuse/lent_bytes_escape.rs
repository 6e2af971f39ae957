use uct_api::{Completion, Handler, Message, Output, Sender};

struct Hoard(Vec<Message<'static>>, &'static [u8]);

impl Handler for Hoard {
    fn on_am(&mut self, _: &mut impl Sender, message: Message<'_>) {
        self.0.push(message);
    }

    fn on_complete(&mut self, _: &mut impl Sender, done: Completion<'_>) {
        if let Output::Bytes(bytes) = done.output {
            self.1 = bytes;
        }
    }
}

fn pack(ep: &mut impl uct_api::Ep, id: uct_api::AmId) {
    let mut bounce_buffer: &mut [u8] = &mut [];
    let _ = ep.am_bcopy(id, |lent| {
        bounce_buffer = lent;
        0
    });
    bounce_buffer.fill(0);
}

fn main() {}
