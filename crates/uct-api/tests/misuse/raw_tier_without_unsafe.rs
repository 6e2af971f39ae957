use uct_api::{Access, AmId, Domain, Ep, Remote, Span};

fn raw(domain: &Domain, ep: &mut impl Ep, id: AmId, spans: &[Span], at: Remote) {
    let _ = domain.register(std::ptr::null_mut(), 8, Access::REMOTE);
    let _ = ep.am_zcopy_raw(id, &[], spans, 0);
    let _ = ep.put_zcopy_raw(spans, at, 0);
    let _ = ep.get_zcopy_raw(spans, at, 0);
}

fn main() {}
