//! Fences order what the transport alone does not.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use mlx5_emu::Verdict;
use uct::{Ep, Iface};
use uct_tests::{A, B, Form, Link, Net, Op, pattern};

uct_tests::cases! {
    fences_alone_send_nothing_and_stop_nothing,
    fenced_atomics_take_effect_in_order: RMA,
    a_fenced_put_waits_for_the_get_before_it: RMA | STEPPED,
    an_interface_fence_does_so_on_every_endpoint: RMA | STEPPED,
    a_fenced_flag_never_precedes_its_data: RMA | STEPPED,
}

fn fences_alone_send_nothing_and_stop_nothing(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    for number in 0..600 {
        net.ep(link).fence();
        net[A].iface.fence_all();
        net.post(link, Op::am(number));
    }
    net.ep(link).fence();
    net.flush(link);
    net.expect(B, 0..600);
}

fn fenced_atomics_take_effect_in_order(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    let window = net.window(B, 8);
    let at = |form: Form, number| form.of(8).numbered(number).at(window.remote());
    let mut tokens = Vec::new();
    for round in 0..50 {
        for op in [
            at(Form::PutShort, round),
            at(Form::Add, 100),
            at(Form::CompareSwap, round + 200).comparing(round + 100),
            at(Form::FetchAdd, 1),
        ] {
            tokens.push(net.post(link, op));
            net.ep(link).fence();
        }
    }
    for (round, tokens) in (0..).zip(tokens.chunks(4)) {
        assert_eq!(net.wait(A, tokens[3]).value, Some(round + 200));
    }
}

/// Gets, then overwrites, the same bytes. The first reply is lost, so the get reads a second time,
/// and sees the put unless that waits.
fn get_then_put<I: Iface>(net: &mut Net<I>, links: &[Link], fence: fn(&mut Net<I>, Link)) {
    for &link in links {
        let window = net.window(B, 100);
        window.write(0, &pattern(1, 100)).unwrap();
        let mut first = true;
        net.bed.set_filter(move |packet| {
            match packet.header().op.is_response() && std::mem::take(&mut first) {
                true => Verdict::Drop,
                false => Verdict::Pass,
            }
        });
        let get = net.post(link, Form::GetBcopy.of(100).at(window.remote()));
        fence(net, link);
        net.post(link, Form::PutShort.of(100).numbered(2).at(window.remote()));
        assert_eq!(net.wait(A, get).bytes, pattern(1, 100));
        net.flush(link);
        net.expect_bytes(&window, 0, &pattern(2, 100));
    }
}

fn a_fenced_put_waits_for_the_get_before_it(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    get_then_put(net, &[link, link], |net, link| net.ep(link).fence());
}

fn an_interface_fence_does_so_on_every_endpoint(net: &mut Net<impl Iface>) {
    let links = [net.pair().0, net.connect(A, B).0];
    get_then_put(net, &[links, links].concat(), |net, _| {
        net[A].iface.fence_all()
    });
}

fn a_fenced_flag_never_precedes_its_data(net: &mut Net<impl Iface>) {
    for _ in [A, B] {
        net.add_with(|nic| nic.out_of_order_writes = true);
    }
    let (link, _) = net.connect(A, B);
    let window = net.window(B, 16);
    net.bed
        .set_filter(|packet| match packet.header().addr.get() % 16 {
            8 => Verdict::Delay(Duration::from_micros(50)),
            _ => Verdict::Pass,
        });
    let mut overtaken = |fenced: bool, number| {
        let put = Form::PutShort.of(8).numbered(number);
        net.post(link, Form::PutShort.of(0).at(window.remote()));
        net.post(link, put.at(window.remote().offset(8)));
        if fenced {
            net.ep(link).fence();
        }
        net.post(link, put.at(window.remote()));
        net.until("the flag", |_| window.words()[0].load(SeqCst) == number);
        let early = window.words()[1].load(SeqCst) != number;
        net.flush(link);
        early
    };
    assert!(overtaken(false, 1), "the adapter does not reorder");
    assert!(!overtaken(true, 2));
}
