//! Puts and gets.

use uct::{Error, Iface, Window};
use uct_tests::{A, B, Form, Link, Net, pattern};

const COPYING: [Form; 3] = [Form::PutShort, Form::PutBcopy, Form::GetBcopy];
const ZERO_COPY: [Form; 5] = [
    Form::PutZcopy,
    Form::PutShared,
    Form::PutRaw,
    Form::GetZcopy,
    Form::GetRaw,
];

uct_tests::cases! {
    moves_0_1_and_the_maximum_and_one_more_is_refused[COPYING],
    moves_the_adapters_largest_message_and_one_more_is_refused[ZERO_COPY]: STEPPED,
    moves_0_1_and_many_packets[ZERO_COPY],
    moves_every_length_up_to_260_at_any_alignment[Form::PUTS.into_iter().chain(Form::GETS)],
    a_get_sees_an_earlier_put: PUT | GET,
    a_message_follows_the_put_before_it: PUT,
    the_target_need_not_call_progress: RMA,
    a_random_mix_gives_the_bytes_of_a_model: RMA,
}

/// Bytes on either side of a target, which must not change.
const MARGIN: usize = 64;

/// Moves `len` bytes to or from `offset` bytes after the margin, and checks both ends.
fn check(net: &mut Net<impl Iface>, link: Link, window: &Window, form: Form, at: [usize; 2]) {
    let [offset, len] = at;
    let range = MARGIN + offset..MARGIN + offset + len;
    let mut expected = pattern(!(len as u64), range.end + MARGIN);
    window.write(0, &expected).unwrap();
    let op = form.of(len).numbered(0xabcd + len as u64);
    let op = op.at(window.remote().offset(range.start));
    if Form::GETS.contains(&form) {
        assert!(net.call(link, op).bytes == expected[range], "{op:?}");
    } else {
        net.post(link, op);
        net.flush(link);
        expected[range].copy_from_slice(&op.payload());
    }
    net.expect_bytes(window, 0, &expected);
}

fn check_limit(net: &mut Net<impl Iface>, link: Link, form: Form) {
    let (limit, max) = form.limit(&net.offered()).unwrap();
    let window = net.window(B, max + 2 * MARGIN);
    for len in [0, 1, max - 1, max] {
        check(net, link, &window, form, [0, len]);
    }
    let len = max + 1;
    let refusal = net.try_post(link, form.of(len).at(window.remote()));
    assert_eq!(refusal, Err(Error::TooLong { limit, len, max }));
    check(net, link, &window, form, [0, 8]);
}

fn moves_0_1_and_the_maximum_and_one_more_is_refused(net: &mut Net<impl Iface>, form: Form) {
    let (link, _) = net.pair();
    check_limit(net, link, form);
}

fn moves_the_adapters_largest_message_and_one_more_is_refused(
    net: &mut Net<impl Iface>,
    form: Form,
) {
    for _ in [A, B] {
        net.add_with(|nic| nic.limits.message_size = 1 << 15);
    }
    let (link, _) = net.connect(A, B);
    assert_eq!(form.limit(&net.offered()).unwrap().1, 1 << 15);
    check_limit(net, link, form);
}

fn moves_0_1_and_many_packets(net: &mut Net<impl Iface>, form: Form) {
    let (link, _) = net.pair();
    let window = net.window(B, 1 << 19);
    for len in [0, 1, 4095, 4096, 4097, 300_001] {
        check(net, link, &window, form, [3, len]);
    }
}

fn moves_every_length_up_to_260_at_any_alignment(net: &mut Net<impl Iface>, form: Form) {
    let (link, _) = net.pair();
    let window = net.window(B, 4096);
    for len in 0..=form.limit(&net.offered()).unwrap().1.min(260) {
        check(net, link, &window, form, [len % 17, len]);
    }
}

fn a_get_sees_an_earlier_put(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    let window = net.window(B, 20_000);
    let put = Form::PutZcopy.of(20_000).numbered(1).at(window.remote());
    net.post(link, put);
    let got = net.call(link, Form::GetZcopy.of(20_000).at(window.remote()));
    assert!(got.bytes == put.payload());
}

fn a_message_follows_the_put_before_it(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    let window = net.window(B, 100_000);
    let put = Form::PutZcopy.of(100_000).numbered(1).at(window.remote());
    net.post(link, put);
    net.post(link, uct_tests::Op::am(2));
    net.until("the message", |net| !net[B].log.messages.is_empty());
    let mut found = vec![0; put.len];
    window.read(0, &mut found).unwrap();
    assert!(found == put.payload());
}

fn the_target_need_not_call_progress(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    let window = net.window(B, 8);
    net[B].paused = true;
    net.post(link, Form::PutShort.of(8).numbered(40).at(window.remote()));
    net.flush(link);
    for _ in 0..1000 {
        net.post(link, Form::Add.of(8).numbered(2).at(window.remote()));
    }
    net.flush(link);
    let got = net.call(link, Form::GetBcopy.of(8).at(window.remote()));
    assert_eq!(got.bytes, 2040u64.to_ne_bytes());
}

fn a_random_mix_gives_the_bytes_of_a_model(net: &mut Net<impl Iface>) {
    const SLOT: usize = 5000;
    const SLOTS: usize = 40;
    net.settings.queues.send_queue_len = 32;
    let (link, _) = net.pair();
    let window = net.window(B, SLOTS * SLOT);
    let (forms, offered) = (net.transfers(), net.offered());
    let mut random = fastrand::Rng::with_seed(7);
    let mut model = vec![0; window.len()];
    let mut messages = Vec::new();
    for _ in 0..10 {
        let mut answers = Vec::new();
        for (index, slot) in model.chunks_mut(SLOT).enumerate() {
            let form = forms[random.usize(..forms.len())];
            let most = form.limit(&offered).map_or(8, |limit| limit.1.min(SLOT));
            let word = u64::from_ne_bytes(*slot.first_chunk().unwrap());
            let op = form.of(random.usize(8..=most)).numbered(random.u64(..));
            let op = op.comparing(word + random.u64(..2));
            let token = net.post(link, op.at(window.remote().offset(index * SLOT)));
            if form.completes() && !Form::AMS.contains(&form) && !Form::PUTS.contains(&form) {
                answers.push((token, slot[..op.len].to_vec()));
            }
            let new = match form {
                Form::Add | Form::FetchAdd => word.wrapping_add(op.number).to_ne_bytes().into(),
                Form::CompareSwap if op.compare == word => op.number.to_ne_bytes().into(),
                _ if Form::PUTS.contains(&form) => op.payload(),
                _ => Vec::new(),
            };
            slot[..new.len()].copy_from_slice(&new);
            messages.extend(Form::AMS.contains(&form).then_some(op.number));
        }
        net.flush(link);
        for (token, expected) in answers {
            let done = net.wait(A, token);
            let found = done
                .value
                .map_or(done.bytes, |old| old.to_ne_bytes().into());
            assert!(found == expected, "{:?}", done.op);
        }
        net.expect_bytes(&window, 0, &model);
    }
    net.expect(B, messages);
}
