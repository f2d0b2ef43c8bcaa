package main

import (
	"errors"
	"io"
	"log"
	"net"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"
)

const (
	request = "ping\n"
	answer  = "pong\n"
)

// On SIGTERM it stops listening at once and finishes what it has accepted, as most servers do.
func serve() {
	listener, err := net.Listen("tcp", ":8080")
	if err != nil {
		log.Fatal(err)
	}
	terminated := make(chan os.Signal, 1)
	signal.Notify(terminated, syscall.SIGTERM)
	go func() {
		<-terminated
		listener.Close()
	}()
	var open sync.WaitGroup
	defer open.Wait()
	for {
		connection, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			log.Fatal(err)
		}
		open.Add(1)
		go func() {
			defer open.Done()
			defer connection.Close()
			connection.SetDeadline(time.Now().Add(timeout))
			if _, err := io.ReadFull(connection, make([]byte, len(request))); err == nil {
				io.WriteString(connection, answer)
			}
		}()
	}
}
