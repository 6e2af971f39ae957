use uct_api::{Handler, Message, Sender};

/// Holds the sender of an outer `progress` call while another interface calls back.
struct Inner<'a, S>(&'a mut S);

impl<S: Sender> Handler for Inner<'_, S> {
    fn on_am(&mut self, tx: &mut impl Sender, _: Message<'_>) {
        std::mem::swap(self.0, tx);
    }
}

fn main() {}
