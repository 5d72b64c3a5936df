package main

import (
	"net/http"
	"net/http/httptest"
	"testing"
)

func TestOnlyAllowedPagesAreAnswered(t *testing.T) {
	f := newFixture(t)
	cases := []struct {
		host, origin string
		onLoopback   bool
		status       int
	}{
		{host: "localhost:11434", onLoopback: true, status: 200},
		{host: "[::1]:1", onLoopback: true, status: 200},
		{host: "page.example", onLoopback: true, status: 403},
		{host: "server.example", status: 200},

		{origin: "http://localhost:3000", status: 200},
		{origin: "app://notes", status: 200},
		{origin: "https://A.shop.example", status: 200},
		{origin: "http://one.example", status: 200},
		{origin: "http://one.example:81", status: 403},
		{origin: "http://localhost.page.example", status: 403},
		{origin: "null", status: 403},
		{host: "page.example:11434", origin: "http://page.example:11434", status: 403},
	}
	for _, c := range cases {
		request := httptest.NewRequest(http.MethodGet, "/api/tags", nil)
		request.Host = c.host
		request.Header.Set("Origin", c.origin)
		reply := httptest.NewRecorder()
		f.front.handler(c.onLoopback).ServeHTTP(reply, request)

		mayRead := reply.Header().Get("Access-Control-Allow-Origin") != ""
		if reply.Code != c.status || mayRead != (c.origin != "" && c.status == 200) {
			t.Errorf("%+v: got %d, %v", c, reply.Code, reply.Header())
		}
	}
}

func TestAPreflightAllowsTheHeadersThatItAsksFor(t *testing.T) {
	request := httptest.NewRequest(http.MethodOptions, "/v1/chat/completions", nil)
	request.Header.Set("Origin", "http://localhost:3000")
	request.Header.Set("Access-Control-Request-Headers", "authorization,x-stainless-os")
	reply := httptest.NewRecorder()
	newFixture(t).front.handler(false).ServeHTTP(reply, request)

	allowed := reply.Header().Get("Access-Control-Allow-Headers")
	if reply.Code != http.StatusNoContent || allowed != "authorization,x-stainless-os" {
		t.Errorf("got %d, %v", reply.Code, reply.Header())
	}
}
