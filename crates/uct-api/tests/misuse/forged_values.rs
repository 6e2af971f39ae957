use uct_api::{AmId, Span};

fn lengthen(span: &mut Span) {
    span.len += 1;
}

fn flow_control_bits() -> AmId {
    AmId(0xff)
}

fn main() {}
