// A C++ program that knows towline only as an installed package. A node greets itself.
#include <iostream>
#include <memory>
#include <stdexcept>
#include <string>
#include <towline/towline.h>

using Op = std::unique_ptr<tow_op, decltype(&tow_op_release)>;

// Starts an op with `start`, and waits for it.
template <typename Start> static Op finished(Start start)
{
    tow_op *op = nullptr;
    if (start(&op) != TOW_OK)
        throw std::runtime_error(tow_last_error());
    Op owned(op, tow_op_release);
    if (tow_op_wait(op) != TOW_OK)
        throw std::runtime_error(tow_op_error(op));
    return owned;
}

int main()
{
    tow_node_options options = TOW_NODE_OPTIONS_INIT;
    tow_op_options patience = TOW_OP_OPTIONS_INIT;
    patience.timeout = 30;
    tow_node *node = nullptr;
    tow_listener *listener = nullptr;
    if (tow_node_create(&options, &node) != TOW_OK ||
        tow_node_listen(node, nullptr, &listener) != TOW_OK)
        throw std::runtime_error(tow_last_error());

    const char *address = tow_listener_address(listener);
    Op connect =
        finished([&](tow_op **op) { return tow_node_connect(node, address, nullptr, op); });
    tow_peer *peer = tow_op_peer(connect.get());

    std::string text = "hello from C++", received(text.size(), ' ');
    tow_buffer from = tow_host_buffer(text.data(), text.size());
    tow_buffer into = tow_host_buffer(&received[0], received.size());
    finished([&](tow_op **op) { return tow_peer_send(peer, &from, 1, 0, &patience, op); });
    finished([&](tow_op **op) { return tow_node_recv(node, &into, 1, 0, 0, &patience, op); });
    std::cout << received << '\n';

    tow_listener_release(listener);
    tow_node_destroy(node);
}
