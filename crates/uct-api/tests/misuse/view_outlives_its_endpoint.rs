use uct_api::{Ep, EpId, Iface};

fn across_close(iface: &mut impl Iface, id: EpId) {
    let mut ep = iface.ep(id).unwrap();
    iface.close(id);
    ep.fence();
}

fn across_progress(iface: &mut impl Iface, id: EpId) {
    let mut ep = iface.ep(id).unwrap();
    iface.progress(&mut ());
    ep.fence();
}

fn words_outlive_their_window(window: uct_api::Window) -> usize {
    let words = window.words();
    drop(window);
    words.len()
}

fn main() {}
