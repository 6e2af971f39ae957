use uct_api::{Ep, Remote, SharedBuf, Window};

fn get_into_shared(ep: &mut impl Ep, shared: SharedBuf, from: Remote) {
    let _ = ep.get_zcopy(shared, from, 0);
}

fn window_as_bytes(window: &Window) -> &[u8] {
    window
}

fn main() {}
