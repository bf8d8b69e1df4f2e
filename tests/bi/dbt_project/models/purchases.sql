SELECT id, buyer_id, bid_price * order_quantity AS amount FROM public.trade
