"""The handshake, with both ends in memory."""

import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from farcall.backends.net import handshake, noise
from farcall.backends.net.errors import ProtocolError
from farcall.backends.net.handshake import Answer, Dialling, Hello, Listening

HELLO = Hello("job", 2, "two", 1, "one", handshake.MAIN, False)

# Test vectors for Noise_NNpsk0_25519_AESGCM_SHA256, from vectors.txt of github.com/flynn/noise 1.0.0 (BSD-3-Clause,
# copyright 2015 Prime Directive). Each row has a prologue, and a payload and a ciphertext for both handshake messages.
EPHEMERALS = bytes(range(0x20, 0x40)), bytes(range(0x41, 0x61))
PSK = b"!verysecretverysecretverysecret!"
PUBLIC = (
    "358072d6365880d1aeea329adf9121383851ed21a28e3b75e965d0d2cd166254",
    "64b101b1d0be5a8704bd078f9895001fc03e8e9f9522f188dd128d9846d48466",
)
VECTORS = [
    (b"", (b"", "4833316e6c21d899aec6c5f0c6e85e13"), (b"", "d3ec4419885d86e6d7310fb1d2263afd")),
    (b"notsecret", (b"", "86959ba2f588031f633a6c0e54a14ae5"), (b"", "c8783e80be055a8f51e32418393af7cd")),
    (
        b"",
        (b"test_msg_0", "d2f8054fcaf80f34700607e4422560b0626b1bc69e65290f6437"),
        (b"test_msg_1", "e21a3177614fce09f014bde7e996fb8c8300777068e6fd2aa7c4"),
    ),
    (
        b"notsecret",
        (b"test_msg_0", "d2f8054fcaf80f347006e0fc25590a31fd33c4626fe59283ea40"),
        (b"test_msg_1", "e21a3177614fce09f014af55e853ed6b88b0e4628e071b23e905"),
    ),
]
FIRST_RECORDS = [
    (b"yellowsubmarine", "6a7b199c69a64cc2ea3c556cf17489fd2ae452d3f3c2a0871cebd327fc31c6"),
    (b"submarineyellow", "e58d43e0c69d8c15df523586b2c58ca40cb0472b5b3775f1cca807fee28a71"),
]


@pytest.mark.parametrize(("prologue", "first", "second"), VECTORS)
def test_published_vectors(prologue, first, second):
    ephemerals = map(X25519PrivateKey.from_private_bytes, EPHEMERALS)
    ends = [noise.Handshake(not side, PSK, prologue, ephemeral) for side, ephemeral in enumerate(ephemerals)]
    for side, (payload, ciphertext) in enumerate([first, second]):
        message = ends[side].write_message(payload)
        assert message.hex() == PUBLIC[side] + ciphertext
        assert ends[1 - side].read_message(message) == payload
    for side, (payload, ciphertext) in enumerate(FIRST_RECORDS):
        assert ends[side].split().sending.encrypt(noise.nonce_of(0), payload, None).hex() == ciphertext
        assert ends[1 - side].split().receiving.decrypt(noise.nonce_of(0), bytes.fromhex(ciphertext), None) == payload


def test_a_nonce_is_four_zeros_and_a_big_endian_number():
    assert noise.nonce_of(0x0102).hex() == "000000000000000000000102"


def shake_hands(on_the_way=lambda number, message: message, secret=b"key"):
    """Returns the four messages."""
    dialler = Dialling(secret, HELLO)
    listener = Listening(b"key")
    greeting = on_the_way(0, dialler.greet())
    response = on_the_way(1, listener.respond(greeting))
    confirmation = on_the_way(2, dialler.confirm(response))
    assert listener.check(confirmation) == HELLO
    welcome = on_the_way(3, listener.answer(Answer("address")))
    assert dialler.conclude(welcome).carrier_address == "address"
    return [greeting, response, confirmation, welcome]


def test_each_connection_has_fresh_keys():
    """The third message has no payload, so it depends on the keys alone."""
    assert shake_hands()[2] != shake_hands()[2]


@pytest.mark.parametrize("secret", [b"", b"another"])
def test_another_key_gets_no_response(secret):
    with pytest.raises(ProtocolError):
        Listening(b"key").respond(Dialling(secret, HELLO).greet())


def test_a_recorded_dialler_cannot_be_replayed():
    greeting, _, confirmation, _ = shake_hands()
    listener = Listening(b"key")
    listener.respond(greeting)
    with pytest.raises(ProtocolError):
        listener.check(confirmation)


def test_a_recorded_listener_cannot_be_replayed():
    response = shake_hands()[1]
    with pytest.raises(ProtocolError):
        shake_hands(lambda number, message: response if number == 1 else message)


def test_every_changed_byte_is_noticed():
    for target, original in enumerate(shake_hands()):
        for place in range(len(original)):

            def change(number, message, target=target, place=place):
                changed = bytearray(message)
                if number == target:
                    changed[place] ^= 0x80
                return bytes(changed)

            with pytest.raises(ProtocolError):
                shake_hands(change)
