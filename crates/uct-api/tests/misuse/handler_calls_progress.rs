use uct_api::{Handler, Message, Sender};

struct Nested;

impl Handler for Nested {
    fn on_am(&mut self, tx: &mut impl Sender, _: Message<'_>) {
        tx.progress(&mut ());
    }
}

fn main() {}
