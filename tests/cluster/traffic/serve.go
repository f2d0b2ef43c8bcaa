package main

import (
	"log"
	"os"
	"os/signal"
	"syscall"
)

const answer = "pong\n"

// On SIGTERM it stops listening at once, as most servers do. It makes three system calls for each
// connection and sends the answer with the FIN, because calls and packets are costly under emulation.
func serve() {
	listener, err := syscall.Socket(syscall.AF_INET6, syscall.SOCK_STREAM, 0)
	check(err)
	check(syscall.SetsockoptInt(listener, syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1))
	check(syscall.Bind(listener, &syscall.SockaddrInet6{Port: 8080}))
	check(syscall.Listen(listener, 4096))
	terminated := make(chan os.Signal, 1)
	signal.Notify(terminated, syscall.SIGTERM)
	go func() {
		<-terminated
		check(syscall.Shutdown(listener, syscall.SHUT_RD))
	}()
	for {
		switch connection, _, err := syscall.Accept(listener); err {
		case nil:
			// The client counts an answer that does not arrive.
			syscall.Sendmsg(connection, []byte(answer), nil, nil, syscall.MSG_MORE|syscall.MSG_NOSIGNAL)
			syscall.Close(connection)
		case syscall.EINTR, syscall.ECONNABORTED:
		case syscall.EINVAL:
			return
		default:
			log.Fatal(err)
		}
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
