use uct_api::{Buf, Ep, Remote, SharedBuf};

fn write(ep: &mut impl Ep, mut buf: Buf, to: Remote) {
    let _ = ep.put_zcopy(buf, to, 0);
    buf.fill(0);
}

fn write_shared(mut shared: SharedBuf) {
    shared.fill(0);
}

fn main() {}
