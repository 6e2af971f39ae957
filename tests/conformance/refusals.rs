//! Calls that are refused send nothing, and leave the endpoint working.

use uct::{Access, AmId, Ep, Error, Iface, Limit, SetupError};
use uct_tests::{A, B, Form, Net, Op};

uct_tests::cases! {
    an_operation_is_unsupported_unless_it_is_offered,
    an_unconnected_endpoint_refuses_everything: TO_EP,
    a_closed_or_foreign_id_names_nothing,
    memory_of_another_domain_is_refused,
    one_span_too_many_is_refused,
    pack_is_not_called_without_resources,
    a_refusal_for_length_names_the_numbers_and_the_remedy,
    a_short_get_into_device_memory_is_refused: GET | STEPPED,
    settings_out_of_range_are_refused_by_name,
    a_retry_count_of_more_than_7_is_refused: RELIABLE,
}

fn an_operation_is_unsupported_unless_it_is_offered(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    let (window, offered) = (net.window(B, 8), net.offered());
    for form in Form::transfers().chain([Form::Check]) {
        let op = form.of(8).at(window.remote());
        let limit = form.limit(&offered).map(|limit| limit.1);
        if net.offers(form.needs()) {
            assert!(limit.is_none_or(|max| max >= 64), "{form:?}: {limit:?}");
            net.post(link, op);
        } else {
            assert!(limit.is_none_or(|max| max == 0), "{form:?}: {limit:?}");
            let refusal = net.try_post(link, op);
            assert!(matches!(refusal, Err(Error::Unsupported(_))), "{refusal:?}");
        }
    }
    net.flush(link);
}

fn an_unconnected_endpoint_refuses_everything(net: &mut Net<impl Iface>) {
    net.add();
    let id = net[A].iface.create_ep().unwrap();
    let (link, window) = (uct_tests::Link { node: A, id }, net.window(A, 8));
    for form in net.transfers() {
        let refusal = net.try_post(link, form.of(8).at(window.remote()));
        assert_eq!(refusal, Err(Error::NotConnected), "{form:?}");
    }
    assert_eq!(net.ep(link).wait_turn(0), Err(Error::NotConnected));
    net.flush(link);
}

fn a_closed_or_foreign_id_names_nothing(net: &mut Net<impl Iface>) {
    let (there, back) = net.pair();
    let refusal = net[A].iface.ep(back.id).err();
    assert_eq!(refusal, Some(Error::UnknownEndpoint(back.id)));
    net[A].iface.close(back.id);
    net.expect_working(there, B);

    net.close(there);
    net.close(back);
    net.settle();
    let (successor, _) = net.connect(A, B);
    let refusal = net.try_post(there, Op::am(0));
    assert_eq!(refusal, Err(Error::UnknownEndpoint(there.id)));
    net.close(there);
    net.expect_working(successor, B);
}

fn memory_of_another_domain_is_refused(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    let window = net.window(B, 64);
    let buf = net[B].iface.domain().alloc(64).unwrap();
    let refused = net.ep(link).am_zcopy(AmId::from_low_bits(0), &[], buf, 0);
    let refused = refused.unwrap_err();
    assert_eq!(
        (refused.error, refused.buf.len()),
        (Error::ForeignMemory, 64)
    );
    if net.offers(Form::PutZcopy.needs() | Form::GetZcopy.needs()) {
        let put = net.ep(link).put_zcopy(refused.buf, window.remote(), 0);
        let put = put.unwrap_err();
        let get = net.ep(link).get_zcopy(put.buf, window.remote(), 0);
        assert_eq!(
            [put.error, get.unwrap_err().error],
            [Error::ForeignMemory; 2]
        );
    }
    net.expect_working(link, B);
}

fn one_span_too_many_is_refused(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    let (offered, window) = (net.offered(), net.window(A, 8));
    let spans = |max| vec![window.registration().span(0, 8).unwrap(); max + 1];
    let too_many = |max| {
        let (limit, len) = (Limit::Spans, max + 1);
        Err(Error::TooLong { limit, len, max })
    };
    let (am, rma) = (offered.max_am_spans, offered.max_rma_spans);
    let (id, target) = (AmId::from_low_bits(0), window.remote());
    // SAFETY: the window outlives the flush at the end.
    unsafe {
        assert_eq!(
            net.ep(link).am_zcopy_raw(id, &[], &spans(am), 0),
            too_many(am)
        );
        if rma != 0 {
            assert_eq!(
                net.ep(link).put_zcopy_raw(&spans(rma), target, 0),
                too_many(rma)
            );
            assert_eq!(
                net.ep(link).get_zcopy_raw(&spans(rma), target, 0),
                too_many(rma)
            );
        }
    }
    net.expect_working(link, B);
}

fn pack_is_not_called_without_resources(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    let sent = net.fill(link, Form::AmBcopy);
    let pack = |_: &mut [u8]| panic!("pack was called");
    let refusal = net.ep(link).am_bcopy(AmId::from_low_bits(0), pack);
    assert_eq!(refusal, Err(Error::NoResource));
    net.expect(B, 0..sent);
}

fn a_refusal_for_length_names_the_numbers_and_the_remedy(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    let max = net.offered().max_am_short.to_string();
    let refusal = net.try_post(link, Form::AmShort.of(70_000)).unwrap_err();
    let text = refusal.to_string();
    for part in ["am_short", "70000", &max, "am_bcopy"] {
        assert!(text.contains(part), "{text}");
    }
    let lying = net
        .ep(link)
        .am_bcopy(AmId::from_low_bits(0), |_| usize::MAX);
    assert!(matches!(lying, Err(Error::TooLong { .. })), "{lying:?}");
    net.expect_working(link, B);
}

fn a_short_get_into_device_memory_is_refused(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    let (window, min) = (net.window(B, 256), net.offered().min_device_get);
    window.write(0, &[7; 256]).unwrap();
    let mut memory = vec![0u8; 256];
    let access = Access::LOCAL_WRITE | Access::DEVICE_MEMORY;
    let domain = net[A].iface.domain().clone();
    // SAFETY: `memory` outlives the registration, and is not touched until that is dropped.
    let registration = unsafe { domain.register(memory.as_mut_ptr(), 256, access) }.unwrap();
    let mut get = |len| {
        let spans = [registration.span(0, len).unwrap()];
        // SAFETY: as above, and the get is waited for.
        unsafe { net.ep(link).get_zcopy_raw(&spans, window.remote(), 0) }
    };
    assert_eq!(get(min - 1), Err(Error::TooShort { len: min - 1, min }));
    assert_eq!(get(min), Ok(()));
    net[A].paused = true;
    net.until("the get", |net| net.bed.stats(A).cqes > 0);
    while net[A].iface.progress(&mut ()) > 0 {}
    assert_eq!(net.bed.stats(A).scattered_cqes, 0);
    drop(registration);
    assert_eq!(memory.iter().take_while(|&&byte| byte == 7).count(), min);
}

fn expect_invalid(net: &mut Net<impl Iface>, name: &str) {
    let device = net[A].device.clone();
    match net.open(&device).map(drop) {
        Err(error @ SetupError::InvalidSetting { .. }) => {
            assert!(error.to_string().contains(name), "{error}")
        }
        other => panic!("{name}: {other:?}"),
    }
    net.settings = Default::default();
}

fn settings_out_of_range_are_refused_by_name(net: &mut Net<impl Iface>) {
    net.add();
    for value in [0, usize::MAX] {
        net.settings.queues.send_queue_len = value;
        expect_invalid(net, "send_queue_len");
        net.settings.queues.recv_queue_len = value;
        expect_invalid(net, "recv_queue_len");
        net.settings.queues.max_endpoints = value;
        expect_invalid(net, "max_endpoints");
        net.settings.flow.window = value;
        expect_invalid(net, "window");
    }
    net.settings.queues.max_kept = usize::MAX;
    expect_invalid(net, "max_kept");
    net.settings.port.service_level = 16;
    expect_invalid(net, "service_level");
}

fn a_retry_count_of_more_than_7_is_refused(net: &mut Net<impl Iface>) {
    net.add();
    net.settings.retry.retries = 8;
    expect_invalid(net, "retries is 8; set it to a value from 0 to 7");
    net.settings.retry.rnr_retries = 255;
    expect_invalid(net, "rnr_retries");
}
