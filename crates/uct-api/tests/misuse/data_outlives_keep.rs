fn read(message: uct_api::Message<'_>) -> u8 {
    let data = message.data();
    drop(message.keep());
    data[0]
}

fn main() {}
